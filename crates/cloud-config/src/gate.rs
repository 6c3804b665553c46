//! When a process may write to Azure.

use std::sync::Arc;

use lazuli_azure::{Permit, WriteGate, WritePermit};
use lazuli_error::Result;
use lazuli_runtime::{Hold, Locker};

/// Lets a write through only while `check` passes, such as that for leadership, and this process has the Lease
/// that it shares with AKS.
/// That Lease stays ours until the write's operation has ended, or for a whole term if nobody waits for that.
pub fn write_gate(check: impl Fn() -> Result<()> + Send + Sync + 'static, locker: Locker) -> WriteGate {
    let check = Arc::new(check);
    Arc::new(move || {
        let (check, locker) = (check.clone(), locker.clone());
        Box::pin(async move {
            check()?;
            let hold = locker.hold().await?;
            // Taking the Lease takes time, and may have outlasted a leader's term.
            check()?;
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
