//! Writing to Azure from a workstation, in turn with AKS as the controller manager does.

use std::sync::Arc;

use kube::Client;
use lazuli_azure::{Arm, CloudConfig, Options, WriteGate, WritePermit};
use lazuli_error::Result;
use lazuli_runtime::Locker;
use tokio::sync::RwLock;

/// A client for Azure whose writes hold the Lease that is shared with AKS. End with [`finish`](Self::finish).
pub struct Writer {
    arm: Arm,
    locker: Locker,
    /// Each write has a share of it.
    writes: Arc<RwLock<()>>,
}

impl Writer {
    /// `check` is asked just before each write is sent, and its error fails that write. Nothing is sent yet.
    pub async fn connect(
        client: &Client,
        config: &CloudConfig,
        check: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (locker, writes) = (Locker::start(client.clone()), Arc::new(RwLock::new(())));
        let shared = (locker.clone(), writes.clone(), Arc::new(check));
        let gate: WriteGate = Arc::new(move || {
            let (locker, writes, check) = shared.clone();
            Box::pin(async move {
                let share = writes.read_owned().await;
                let hold = locker.hold().await?;
                check()?;
                Ok(Box::new((hold, share)) as WritePermit)
            })
        });
        let options = Options { write_gate: Some(gate), ..Options::default() };
        Ok(Self { arm: Arm::connect_from_workstation(config, options).await?, locker, writes })
    }

    /// The client.
    pub fn arm(&self) -> Arm {
        self.arm.clone()
    }

    /// Gives the Lease back, once every write has ended or been dropped.
    pub async fn finish(&self) -> Result<()> {
        // An aborted task keeps its hold until the runtime comes round to it.
        let _no_writes = self.writes.write().await;
        self.locker.release().await
    }
}
