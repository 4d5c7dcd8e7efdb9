//! The fuzz target for [`r_fuzz::replies`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(replies);
