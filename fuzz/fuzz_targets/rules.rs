//! The fuzz target for [`r_fuzz::rules`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(rules);
