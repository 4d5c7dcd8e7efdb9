//! Injects the scenario's faults, and schedules the checks that follow the last one.

use crate::constants::{MS, SECOND};
use crate::event::Event;
use crate::fault::{Fault, LOAD_PAUSE_US, ScenarioKind};
use crate::world::World;

/// Every node must serve within this time after the last fault has ended.
const RECOVERY_TIMEOUT_US: u64 = 3 * SECOND;

/// The counts must agree within this time after the last fault has ended.
const AGREEMENT_TIMEOUT_US: u64 = 6 * SECOND;

impl World<'_> {
    /// Schedules the fault at `index`, or [`Event::FaultsEnded`] if there is none.
    pub fn schedule_fault(&mut self, index: usize) {
        match self.scenario.faults.get(index) {
            Some(scheduled) => self.schedule_after(scheduled.delay_us, Event::InjectFault(index)),
            None => self.schedule_at(self.faults_end_us.max(self.now_us) + 1, Event::FaultsEnded),
        }
    }

    /// Injects the fault at `index`, and schedules the next.
    pub fn inject_fault(&mut self, index: usize) {
        if self.scenario.kind == ScenarioKind::OneAtATime
            && !(0..self.scenario.node_count).all(|node| self.is_serving(node))
        {
            self.schedule_after(10 * MS, Event::InjectFault(index));
            return;
        }

        let fault = &self.scenario.faults[index].fault;
        self.print_trace(format_args!("{fault:?}"));
        let duration_us = self.apply_fault(fault);
        self.faults_end_us = self.faults_end_us.max(self.now_us + duration_us);
        self.schedule_fault(index + 1);
    }

    /// Ends the packet loss, and schedules the recovery check and the end of the run.
    pub fn start_recovery(&mut self) {
        self.print_trace(format_args!("all faults have ended"));
        self.network.loss_probability = 0.0;
        self.load_end_us = self.now_us + self.scenario.load_after_faults_us;

        self.recovery_deadline_us = self.now_us + RECOVERY_TIMEOUT_US;
        self.schedule_at(self.recovery_deadline_us, Event::CheckRecovery);

        let end_us = (self.load_end_us + SECOND).max(self.now_us + AGREEMENT_TIMEOUT_US);
        self.schedule_at(end_us, Event::EndRun);
    }

    /// Starts `fault`, and returns its duration in microseconds.
    fn apply_fault(&mut self, fault: &Fault) -> u64 {
        match *fault {
            Fault::Restart {
                node,
                is_graceful,
                wipes_disk,
                downtime_us,
            } => {
                self.stop_node(node, is_graceful, wipes_disk);
                self.schedule_after(downtime_us, Event::StartNode(node));
                downtime_us
            }
            Fault::PauseLoad => {
                self.load_paused_until_us = self.now_us + LOAD_PAUSE_US;
                LOAD_PAUSE_US
            }
            Fault::RestartAll {
                wiped_node,
                ref downtimes_us,
            } => {
                for (node, &downtime_us) in downtimes_us.iter().enumerate() {
                    self.stop_node(node, true, wiped_node == Some(node));
                    self.schedule_after(downtime_us, Event::StartNode(node));
                }
                downtimes_us.iter().copied().max().unwrap_or(0)
            }
            Fault::Stall { node, duration_us } => {
                self.stall_node(node, duration_us);
                duration_us
            }
            Fault::Partition {
                endpoint_mask,
                is_one_way,
                duration_us,
            } => {
                let until_us = self.now_us + duration_us;
                self.network.block_outbound(endpoint_mask, until_us);
                if !is_one_way {
                    self.network.block_outbound(!endpoint_mask, until_us);
                }
                duration_us
            }
            Fault::PeerLinksDown { duration_us } => {
                self.network.block_peer_links(self.now_us + duration_us);
                duration_us
            }
            Fault::ResetConnections { node } => {
                self.reset_connections_to(node);
                0
            }
            Fault::ClockStep {
                node,
                step_ms,
                duration_us,
            } => {
                self.hosts[node].wall_clock_error_ms += step_ms;
                let step_back = Event::StepClock {
                    node,
                    step_ms: -step_ms,
                };
                self.schedule_after(duration_us, step_back);
                duration_us
            }
        }
    }
}
