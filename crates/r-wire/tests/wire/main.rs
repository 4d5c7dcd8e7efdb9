//! Tests of the wire format: test vectors, round trips and malformed input.

mod codec;
mod fixtures;
mod keys;
mod malformed;
mod native;
mod sealing;
mod strategies;
mod top;
mod vectors;
