//! Writing to Azure from a workstation, in turn with AKS as the controller manager does.

use std::sync::Arc;

use kube::Client;
use lazuli_azure::{Arm, CloudConfig, Options, Permit, WriteGate, WritePermit};
use lazuli_error::Result;
use lazuli_runtime::{Hold, Locker};

/// A client for Azure whose writes hold the Lease that is shared with AKS. End with [`finish`](Self::finish).
pub struct Writer {
    arm: Arm,
    locker: Locker,
}

struct Turn {
    _hold: Hold,
}

impl Permit for Turn {}

impl Writer {
    /// `check` is asked just before each write is sent, and its error fails that write. Nothing is sent yet.
    pub async fn connect(
        client: &Client,
        config: &CloudConfig,
        check: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let locker = Locker::start(client.clone(), "lazuli");
        let shared = (locker.clone(), Arc::new(check));
        let gate: WriteGate = Arc::new(move || {
            let (locker, check) = shared.clone();
            Box::pin(async move {
                let _hold = locker.hold().await?;
                check()?;
                Ok(Box::new(Turn { _hold }) as WritePermit)
            })
        });
        let options = Options { write_gate: Some(gate), ..Options::default() };
        Ok(Self { arm: Arm::connect_from_workstation(config, options).await?, locker })
    }

    /// The client.
    pub fn arm(&self) -> Arm {
        self.arm.clone()
    }

    /// Gives the Lease back, once every write has ended or been dropped.
    pub async fn finish(&self) -> Result<()> {
        self.locker.release().await
    }
}
