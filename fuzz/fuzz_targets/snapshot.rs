//! The fuzz target for [`r_fuzz::snapshot`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(snapshot);
