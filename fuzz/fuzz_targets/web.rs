//! The fuzz target for [`r_fuzz::web`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(web);
