//! The fuzz target for [`r_fuzz::search`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(search);
