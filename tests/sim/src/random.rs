//! The seeded random number generator.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;

/// A named algorithm, because `StdRng` may change between releases of `rand`.
pub type SeededRng = Xoshiro256PlusPlus;

/// Returns a uniformly chosen element of `choices`.
pub fn choose_one<T: Copy>(rng: &mut SeededRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("choices is not empty")
}
