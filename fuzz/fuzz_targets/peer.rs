//! The fuzz target for [`r_fuzz::peer`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(peer);
