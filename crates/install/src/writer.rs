//! Writing to Azure from a workstation, in turn with AKS as the controller manager does.

use kube::Client;
use lazuli_azure::{Arm, CloudConfig, Options};
use lazuli_cloud_config::write_gate;
use lazuli_error::Result;
use lazuli_runtime::Locker;

/// A client for Azure whose writes hold the Lease that is shared with AKS. End with [`finish`](Self::finish).
pub struct Writer {
    arm: Arm,
    locker: Locker,
}

impl Writer {
    /// `check` is asked just before each write is sent, and its error fails that write. Nothing is sent yet.
    pub async fn connect(
        client: &Client,
        config: &CloudConfig,
        check: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let locker = Locker::start(client.clone(), "lazuli");
        let gate = write_gate(check, locker.clone());
        let options = Options { write_gate: Some(gate), ..Options::default() };
        Ok(Self { arm: Arm::connect_from_workstation(config, options).await?, locker })
    }

    /// The client.
    pub fn arm(&self) -> Arm {
        self.arm.clone()
    }

    /// Gives the Lease back, unless a write was dropped while its operation may still run.
    pub async fn finish(&self) -> Result<()> {
        self.locker.release().await
    }
}
