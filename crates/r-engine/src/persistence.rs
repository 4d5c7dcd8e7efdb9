//! The interface through which a server stores the operation log and decides what to delete.

use std::sync::Arc;

use crate::engine::Engine;
use crate::operation_log::{Archive, Block, BlockHeader, Span};
use crate::time::LocalTime;

impl Engine {
    /// Continues the log that is stored in `archive`, whose newest block is `last`. Call this once,
    /// before any other method of the log and before [`Recovery`](crate::Recovery).
    pub fn attach_archive(&self, archive: Arc<dyn Archive>, last: Option<&BlockHeader>) {
        self.log.attach_archive(archive, last);
    }

    /// Seals a block, and returns all blocks in memory that have not been
    /// [confirmed](Self::confirm_stored). If older ones did not fit in memory, that is an
    /// [unlogged change](Self::count_unlogged_changes).
    pub fn commit_log(&self, now: LocalTime) -> Vec<Arc<Block>> {
        self.seal_log(now);
        self.log.list_unstored_blocks()
    }

    /// Records that the archive has the committed blocks below `end_block`.
    pub fn confirm_stored(&self, end_block: u64) {
        self.log.confirm_stored(end_block);
    }

    /// Returns whether `span` has unexpired operations that a peer may lack, or may still send.
    pub fn is_needed_for_repair(&self, span: &Span, now: LocalTime) -> bool {
        self.log.is_needed_for_repair(span, now)
    }

    /// Records that the archive has lost `span` or is about to delete it. The next committed block
    /// must be durable before the deletion, or a restart would take the log to be complete.
    pub fn record_discarded(&self, span: &Span, now: LocalTime) {
        self.log.record_discarded(span, now);
    }

    /// Returns a number that increases whenever the state changes in a way that the log cannot
    /// replay, so that only a snapshot can save it.
    pub fn count_unlogged_changes(&self) -> u64 {
        self.log.count_unlogged_changes()
    }

    /// Sets the *repair horizon*: the time before which every node has every other's operations.
    /// The log is needed for repair from shortly before then.
    pub fn set_repair_horizon(&self, horizon: LocalTime) {
        self.log.set_repair_horizon(horizon);
    }

    /// Returns the [repair horizon](Self::set_repair_horizon), which survives a restart.
    pub fn get_repair_horizon(&self) -> LocalTime {
        self.log.get_checkpoint().repair_horizon
    }

    /// Returns the name for each tenant index that a block may use. The list only grows.
    pub fn list_tenant_names(&self) -> Vec<String> {
        let tenants = self.tenants.read();
        let names = tenants.as_slice().iter().map(|tenant| tenant.name.clone());
        names.collect()
    }

    /// Returns the length of [`list_tenant_names`](Self::list_tenant_names).
    pub fn count_tenants(&self) -> usize {
        self.tenants.read().as_slice().len()
    }

    /// Returns the index of the tenant called `name`, which is added if necessary. Returns `None`
    /// if there are too many tenants.
    pub fn resolve_tenant(&self, name: &str) -> Option<u16> {
        Some(self.tenants.write().get_or_insert(name)?.index)
    }
}
