//! Making the nodes' core slower, so that packed calls from one other core can overload it.
//!
//! A cgroup's CPU quota is enforced at scheduler ticks, so it would pause the nodes for longer than a
//! round. A real-time thread that occupies most of each millisecond slows them evenly.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};
use std::{fs, hint};

use r_harness::run_on_core;

const PERIOD: Duration = Duration::from_millis(1);

/// Occupies a core until it is dropped.
pub struct CpuThrottle {
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl CpuThrottle {
    /// Leaves about `available_percent` of `core` to other threads.
    pub fn start(core: usize, available_percent: u32) -> Self {
        let idle_duration = PERIOD * available_percent / 100;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (started_sender, started_receiver) = mpsc::channel();
        let thread = thread::spawn({
            let is_stopping = is_stopping.clone();
            move || {
                run_on_core(core, || {
                    set_real_time_priority();
                    started_sender.send(()).unwrap();
                    while !is_stopping.load(Relaxed) {
                        spin_for(PERIOD - idle_duration);
                        sleep(idle_duration);
                    }
                });
            }
        });
        started_receiver
            .recv()
            .expect("the throttle's thread did not start");
        Self {
            is_stopping,
            thread: Some(thread),
        }
    }
}

impl Drop for CpuThrottle {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

fn set_real_time_priority() {
    let task_path = fs::read_link("/proc/thread-self").unwrap();
    let status = Command::new("chrt")
        .args(["--fifo", "--pid", "1"])
        .arg(task_path.file_name().unwrap())
        .status()
        .expect("throttling the nodes needs chrt");
    assert!(status.success(), "a real-time priority needs root");
}

fn spin_for(duration: Duration) {
    let deadline = Instant::now() + duration;
    while Instant::now() < deadline {
        hint::spin_loop();
    }
}
