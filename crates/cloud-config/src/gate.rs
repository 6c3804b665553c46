//! When a process may write to Azure.

use std::sync::Arc;

use lazuli_azure::{Permit, WriteGate, WritePermit};
use lazuli_runtime::{Hold, Leadership, Locker};

/// Lets a write through only while this process leads and has the Lease that it shares with AKS.
/// That Lease stays ours until the write's operation has ended, or for a whole term if nobody waits for that.
pub fn write_gate(leadership: Leadership, locker: Locker) -> WriteGate {
    Arc::new(move || {
        let (leadership, locker) = (leadership.clone(), locker.clone());
        Box::pin(async move {
            leadership.check()?;
            let hold = locker.hold().await?;
            // Taking the Lease may have outlasted our term.
            leadership.check()?;
            Ok(Box::new(Turn(hold)) as WritePermit)
        })
    })
}

struct Turn(Hold);

impl Permit for Turn {
    fn abandon(&self) {
        self.0.abandon();
    }
}
