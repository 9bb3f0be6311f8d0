//! Decides whether the one thread that was running at a wake-up may be named for it.
//!
//! The moment of a wake-up is known to some tens of microseconds, but about one in forty comes much
//! later than its waker's call, as when a virtual CPU has to be woken first. Where the waker seldom
//! runs alone, those are a large part of the times that a single thread is found, and that thread
//! is then a bystander. So it has to be the only one for a good while around, or to be found often.

/// How many of a thread's last waits are remembered, and in how many of them the same suspect has
/// to have been alone.
const REMEMBERED: usize = 32;
const OFTEN: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Suspects {
    /// 0 where there was none, or more than one.
    latest: [i32; REMEMBERED],
    next: usize,
}

impl Suspects {
    /// `near` could have ended the wait and ran at its wake-up, and `around` counts them together
    /// with those that ran shortly before or after.
    pub fn judge(&mut self, near: &[i32], around: usize) -> Option<i32> {
        let alone = <[i32; 1]>::try_from(near).ok().map(|[tid]| tid);
        self.latest[self.next] = alone.unwrap_or(0);
        self.next = (self.next + 1) % REMEMBERED;
        alone.filter(|tid| {
            around == 1 || self.latest.iter().filter(|it| *it == tid).count() >= OFTEN
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bystander_that_is_now_and_then_found_alone_is_never_named() {
        let (mut suspects, waker, bystander) = (Suspects::default(), 7, 8);
        for wait in 0..400 {
            let near: &[i32] = if wait % 20 == 0 {
                &[bystander]
            } else {
                &[waker, bystander]
            };
            assert_eq!(suspects.judge(near, 2), None);
        }
        assert_eq!(suspects.judge(&[waker], 1), Some(waker));
        assert_eq!(
            [(); 2].map(|()| suspects.judge(&[waker], 2)),
            [None, Some(waker)]
        );
    }
}
