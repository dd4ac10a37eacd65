//! Random bytes that nobody can guess.

/// They come from the system, since AWS-LC spends some 70 ms on gathering entropy before its first
/// byte. Every client command would wait for that.
pub(crate) fn bytes<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}
