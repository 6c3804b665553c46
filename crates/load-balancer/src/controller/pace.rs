//! How soon one plan may follow another. What arrives meanwhile shares the next.

use std::time::Duration;

use tokio::time::Instant;

/// In the long run, planning takes one part in this many of the time.
const SHARE: u32 = 20;

/// How far ahead of that share it may get, which is enough for any single change.
const CREDIT: Duration = Duration::from_secs(10);

const LONGEST_REST: Duration = Duration::from_secs(1);

/// A plan looks at the whole cluster, and a long burst would ask for one after every read and every patch.
pub(super) struct Pace {
    /// When the plans so far will have been paid for.
    paid: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self { paid: Instant::now() }
    }

    /// When the next plan may start, after one that has just ended. At best, planning takes a third of the time.
    pub(super) fn rest_after(&mut self, took: Duration) -> Instant {
        let now = Instant::now();
        self.paid = (self.paid.max(now) + took * SHARE).min(now + CREDIT + LONGEST_REST);
        now + (self.paid - now).saturating_sub(CREDIT).max(took * 2).min(LONGEST_REST)
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_few_plans_follow_closely_and_endless_ones_take_a_twentieth_of_the_time() {
    let (mut pace, took, mut rests) = (Pace::new(), Duration::from_millis(30), Vec::new());
    for _ in 0..100 {
        tokio::time::advance(took).await;
        rests.push(pace.rest_after(took) - Instant::now());
        tokio::time::advance(rests.last().copied().unwrap()).await;
    }
    assert_eq!((rests[10], rests[99]), (took * 2, took * 19));
    assert_eq!(pace.rest_after(Duration::from_secs(60)) - Instant::now(), LONGEST_REST);
    tokio::time::advance(CREDIT + LONGEST_REST).await;
    assert_eq!(pace.rest_after(took) - Instant::now(), took * 2);
}
