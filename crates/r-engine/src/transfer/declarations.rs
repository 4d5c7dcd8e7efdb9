//! The tenant records that an export must send before it uses a tenant index.

use super::record;
use crate::engine::Engine;

/// Tracks which tenants the stream uses, so that each is declared once before its first use.
#[derive(Default)]
pub struct TenantDeclarations {
    /// By tenant index, whether the tenant is declared or in `pending`.
    is_used: Vec<bool>,
    /// The indexes of the tenants that still need a declaration.
    pending: Vec<u16>,
}

impl TenantDeclarations {
    /// Schedules a declaration for the tenant, unless it has been used before.
    #[inline]
    pub fn require_tenant(&mut self, tenant_index: u16) {
        let index = usize::from(tenant_index);
        if index >= self.is_used.len() {
            self.is_used.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.is_used[index], true) {
            self.pending.push(tenant_index);
        }
    }

    /// Returns a chunk that declares the newly used tenants, if there are any.
    pub fn take_pending_records(&mut self, engine: &Engine) -> Option<Vec<u8>> {
        let mut chunk = Vec::new();
        for tenant_index in self.pending.drain(..) {
            let tenants = engine.tenants.read();
            record::write_tenant(&mut chunk, tenant_index, &tenants.get(tenant_index).name);
        }
        (!chunk.is_empty()).then_some(chunk)
    }
}
