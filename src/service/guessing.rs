//! Slows down whoever tries one key after another.
//!
//! Past the limit, an address may still use keys that have worked before, so that one guesser behind a proxy does not
//! lock everyone out. Only different wrong keys count: a notebook that polls with a revoked key is not guessing.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

const WINDOW: Duration = Duration::from_secs(60);
/// Of addresses, and of keys that have worked.
const MOST_REMEMBERED: usize = 10_000;

/// Holds hashes, never keys.
#[derive(Default)]
pub struct Guesses {
    worked: HashSet<String>,
    wrong: HashMap<IpAddr, (Instant, HashSet<u32>)>,
}

impl Guesses {
    pub fn may_try(&self, address: IpAddr, hash: &str, limit: usize, now: Instant) -> bool {
        let is_spent = |(since, wrong): &(Instant, HashSet<_>)| now - *since < WINDOW && wrong.len() >= limit;
        !self.wrong.get(&address).is_some_and(is_spent) || self.worked.contains(hash)
    }

    pub fn worked(&mut self, hash: &str) {
        if !self.worked.contains(hash) {
            if self.worked.len() >= MOST_REMEMBERED {
                self.worked.clear();
            }
            self.worked.insert(hash.to_owned());
        }
    }

    pub fn failed(&mut self, address: IpAddr, hash: &str, now: Instant) {
        if self.wrong.len() >= MOST_REMEMBERED {
            self.wrong.clear();
        }
        let (since, wrong) = self.wrong.entry(address).or_insert_with(|| (now, HashSet::new()));
        if now - *since >= WINDOW {
            (*since, *wrong) = (now, HashSet::new());
        }
        wrong.insert(crc32fast::hash(hash.as_bytes()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guesser_is_held_back_for_a_minute_and_alone() {
        let (mut guesses, now) = (Guesses::default(), Instant::now());
        let [guesser, other] = [1, 2].map(|last| IpAddr::from([127, 0, 0, last]));
        guesses.worked("known");
        for hash in ["a", "a", "a"] {
            guesses.failed(guesser, hash, now);
        }
        assert!(guesses.may_try(guesser, "new", 2, now));
        guesses.failed(guesser, "b", now);
        assert!(!guesses.may_try(guesser, "new", 2, now));
        assert!(guesses.may_try(guesser, "known", 2, now) && guesses.may_try(other, "new", 2, now));
        assert!(guesses.may_try(guesser, "new", 2, now + WINDOW));
    }
}
