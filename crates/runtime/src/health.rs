//! Whether the process is alive, and whether it is ready.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use lazuli_error::{Error, Kind, Result, Subject};
use tokio::time::Instant;

use crate::sync::Held;

type Probe = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The process's named checks. Clones share them, and a check replaces an earlier one of its name.
///
/// Liveness is for what a restart would cure, such as a stuck loop. An API server or a cloud that is away
/// belongs to readiness.
#[derive(Clone, Default)]
pub struct Health {
    live: Arc<Mutex<BTreeMap<String, Probe>>>,
    ready: Arc<Mutex<BTreeMap<String, Probe>>>,
}

/// The outcome of one named check.
#[derive(Clone, Debug)]
pub struct Check {
    /// The name under which it was added.
    pub name: String,
    /// Why it fails, if it does.
    pub result: Result<()>,
}

impl Health {
    /// Adds a liveness check that fails when the loop has neither beaten nor idled for `patience`.
    pub fn heartbeat(&self, name: &str, patience: Duration) -> Heartbeat {
        let pulse = Arc::new(Mutex::new(Pulse { last: Instant::now(), idlers: 0 }));
        let heartbeat = Heartbeat(Arc::new(Beating(pulse.clone())));
        let check = move || {
            let pulse = pulse.lock().held();
            let silent = pulse.last.elapsed();
            if pulse.idlers > 0 || silent <= patience {
                return Ok(());
            }
            let message = format!("the loop has made no progress for {} s", silent.as_secs());
            Err(Error::new(Kind::Transient, Subject::Unknown, message))
        };
        self.live.lock().held().insert(name.into(), Arc::new(check));
        heartbeat
    }

    /// Adds a readiness check. It runs for each request, so it must not block.
    pub fn ready_when(&self, name: &str, check: impl Fn() -> Result<()> + Send + Sync + 'static) {
        self.ready.lock().held().insert(name.into(), Arc::new(check));
    }

    /// Runs the liveness checks.
    pub fn liveness(&self) -> Vec<Check> {
        run(&self.live)
    }

    /// Runs the liveness checks, then the readiness checks.
    pub fn readiness(&self) -> Vec<Check> {
        [run(&self.live), run(&self.ready)].concat()
    }
}

fn run(probes: &Mutex<BTreeMap<String, Probe>>) -> Vec<Check> {
    let probes = probes.lock().held().clone();
    probes.into_iter().map(|(name, probe)| Check { name, result: probe() }).collect()
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Health").finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Pulse {
    last: Instant,
    idlers: usize,
}

/// A loop's sign of life. A loop that ends by dropping it stays healthy, unless it ended in a panic.
#[derive(Clone, Debug)]
pub struct Heartbeat(Arc<Beating>);

#[derive(Debug)]
struct Beating(Arc<Mutex<Pulse>>);

impl Drop for Beating {
    fn drop(&mut self) {
        self.0.lock().held().idlers += usize::from(!std::thread::panicking());
    }
}

impl Heartbeat {
    /// Says that the loop has come round.
    pub fn beat(&self) {
        self.0.0.lock().held().last = Instant::now();
    }

    /// Awaits something that may rightly take for ever, such as the next change, and then beats.
    pub async fn idle<T>(&self, wait: impl Future<Output = T>) -> T {
        struct Idling<'a>(&'a Mutex<Pulse>);
        impl Drop for Idling<'_> {
            fn drop(&mut self) {
                let mut pulse = self.0.lock().held();
                *pulse = Pulse { last: Instant::now(), idlers: pulse.idlers - 1 };
            }
        }
        self.0.0.lock().held().idlers += 1;
        let _idling = Idling(&self.0.0);
        wait.await
    }
}
