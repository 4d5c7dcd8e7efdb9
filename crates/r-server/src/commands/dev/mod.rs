//! `r-server dev`: runs a temporary three-node fleet in one process, and prints how to call it.

mod demo;
mod fleet;
mod guide;

use anyhow::Result;
use r_service::signals::listen_for_termination;
use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::node::Node;

/// Runs the fleet until SIGTERM, SIGINT or SIGHUP, then deletes its state.
pub async fn run_dev_fleet() -> Result<()> {
    let termination = listen_for_termination()?;
    let mut terminal_closed = signal(SignalKind::hangup())?;

    let state_root = tempfile::TempDir::with_prefix("r-server-dev-")?;
    let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default())?;
    let nodes = fleet::start_nodes(&key, state_root.path()).await?;

    let demo_then_idle = async {
        demo::run_demo(&key, &nodes).await?;
        std::future::pending().await
    };
    let run_result = tokio::select! {
        result = demo_then_idle => result,
        () = termination => Ok(()),
        _ = terminal_closed.recv() => Ok(()),
    };

    let stop_tasks: JoinSet<_> = nodes.into_iter().map(Node::stop).collect();
    let stop_results = stop_tasks.join_all().await;
    stop_results.into_iter().fold(run_result, Result::and)
}
