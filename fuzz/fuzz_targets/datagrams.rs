//! The fuzz target for [`r_fuzz::datagrams`].
#![cfg_attr(fuzzing, no_main)]

r_fuzz::main!(datagrams);
