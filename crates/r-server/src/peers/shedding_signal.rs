//! Wakes the peer tasks that have work only while the node sheds load.

use std::sync::Arc;

use r_engine::Engine;
use tokio::sync::Notify;

#[derive(Clone)]
pub struct SheddingSignal {
    engine: Arc<Engine>,
    started: Arc<Notify>,
}

impl SheddingSignal {
    /// Registers with `engine`, which has one listener. Clone the result for each task.
    pub fn register(engine: Arc<Engine>) -> Self {
        let started = Arc::new(Notify::new());
        let notify = started.clone();
        engine.set_shedding_listener(move || notify.notify_waiters());
        Self { engine, started }
    }

    /// Returns as soon as the node sheds.
    pub async fn wait_until_shedding(&self) {
        loop {
            // A `Notified` receives `notify_waiters` from its creation, so no start is missed.
            let started = self.started.notified();
            if self.engine.is_shedding() {
                return;
            }
            started.await;
        }
    }
}
