//! Fuzzes the snapshot reader with raw bytes, and with frames that have valid checksums.

use bytes::Buf;
use r_engine::Recovery;
use serde::{Deserialize, Serialize};

use crate::messages::TestKey;
use crate::node::{Node, NodeStep, generate_sample_steps};
use crate::script::{decode_steps, encode_steps, without_payload};
use crate::storage::clock_reading::{BootId, ClockReading};
use crate::storage::frame::ReadError;
use crate::storage::snapshot_format::{SnapshotHeader, read_chunks, write_snapshot};

const MAGIC_BYTES: usize = 8;
const WRITER_BOOT_ID: BootId = [1; 16];
const OTHER_BOOT_ID: BootId = [2; 16];

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    /// Appends the payload to the file.
    AppendRaw,
    /// Appends the payload to the file as a frame with a valid length and checksum.
    AppendFrame,
    /// Loads the file, and starts a new one.
    Load {
        has_rebooted: bool,
    },
    Node(NodeStep),
}

/// Checks that after loading any file, the node still decides, sweeps and writes a valid snapshot.
pub fn run_input(input: &[u8]) -> usize {
    // A server recovers only into a new engine. This one is in use, and would replay its own log.
    let mut node = Node::with_log(1, false);
    let mut file = Vec::new();
    let mut accepted_count = 0;
    node.check_control_tenant();

    for (step, payload) in decode_steps(input) {
        match step {
            Step::AppendRaw => file.extend(payload),
            Step::AppendFrame => {
                let length = (payload.len() as u32).to_le_bytes();
                let checksum = crc32fast::hash(&[&length, payload].concat());
                file.extend([&length, &checksum.to_le_bytes(), payload].concat());
            }
            Step::Load { has_rebooted } => {
                let boot_id = if has_rebooted {
                    OTHER_BOOT_ID
                } else {
                    WRITER_BOOT_ID
                };
                let result = load_snapshot(&file, &node, boot_id);
                accepted_count += usize::from(result.is_ok());
                file.clear();
            }
            Step::Node(node_step) => _ = node.run_step(node_step, payload),
        }
    }

    node.check_control_tenant();
    node.check_snapshot();
    accepted_count
}

fn load_snapshot(mut file: &[u8], node: &Node, boot_id: BootId) -> Result<(), ReadError> {
    let now = node.now();
    let header = SnapshotHeader::read(&mut file)?;
    let mut recovery = Recovery::new(
        header
            .clocks
            .compute_offset(&ClockReading::new(now, boot_id)),
    );
    let result = read_chunks(&mut file, &node.engine, &mut recovery, now);
    recovery.finish(&node.engine, now);
    result
}

/// Returns three seeds for each key, all from one valid snapshot: frame by frame, the same followed
/// by requests to its buckets, and as raw bytes.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for key in TestKey::ALL {
        let mut writer = Node::new(1);
        for (step, pdu) in generate_sample_steps(key, 0) {
            writer.run_step(step, &pdu);
        }
        let mut file = Vec::new();
        write_snapshot(&mut file, &writer.engine, WRITER_BOOT_ID, || writer.now()).unwrap();

        let (magic, mut frames) = file.split_at(MAGIC_BYTES);
        let mut steps = vec![(Step::AppendRaw, magic.to_vec())];
        while frames.has_remaining() {
            let length = frames.get_u32_le() as usize;
            let _checksum = frames.get_u32_le();
            steps.push((Step::AppendFrame, frames.copy_to_bytes(length).into()));
        }
        let load = without_payload(Step::Load {
            has_rebooted: key == TestKey::B,
        });
        steps.push(load.clone());
        seeds.push(encode_steps(steps.clone()));

        steps.extend(generate_sample_steps(key, 10).map(|(step, pdu)| (Step::Node(step), pdu)));
        seeds.push(encode_steps(steps));

        seeds.push(encode_steps([(Step::AppendRaw, file), load]));
    }
    seeds
}
