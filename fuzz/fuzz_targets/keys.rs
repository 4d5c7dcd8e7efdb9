//! The fuzz target for [`r_fuzz::keys`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(keys);
