//! The interface of a server that a closed loop can measure.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use crate::benchmark::Sampler;
use crate::context::BenchContext;
use crate::load::closed_loop::{ClosedLoop, Concurrency};
use crate::load::core_blocker::CoreBlocker;

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A running server. Dropping it kills its processes.
pub trait Server: 'static {
    /// The process whose CPU time and memory are measured. It runs on the server core.
    fn pid(&self) -> u32;

    /// Creates the buckets that must be live before the measurement starts.
    fn fill_buckets(&self) -> Result<()>;

    /// Connects a closed loop that sends the measured requests.
    fn create_load(&self, concurrency: Concurrency) -> Result<ClosedLoop>;

    /// Fills the server, and returns a sampler that owns it.
    fn into_sampler(
        self: Box<Self>,
        context: &BenchContext,
        concurrency: Concurrency,
    ) -> Result<Sampler<'static>> {
        self.fill_buckets()?;
        let mut load = self.create_load(concurrency)?;
        if concurrency.in_bursts {
            load = load.with_bursts(CoreBlocker::start(self.pid(), context.server_core)?);
        }
        Ok(Box::new(move |duration| {
            load.take_sample(self.pid(), duration)
        }))
    }
}
