//! Fuzzes the client with valid replies that are mutated before or after sealing.

mod end_to_end;
mod fixture;
mod mock_server;
mod step;
mod top;

use std::time::Duration;

use crate::messages::TestKey;
use crate::script::{decode_steps, encode_steps, without_payload};
use fixture::Fixture;
use step::{CALL_KIND_COUNT, ReplyStep, Step};

/// Checks that only an authentic reply whose blocks match the request decides a call, and that
/// every call ends exactly once.
pub fn run_input(input: &[u8]) -> usize {
    let key = match decode_steps(input).next() {
        Some((Step::SelectKey(key), _)) => key,
        _ => TestKey::B,
    };

    let mut fixture = Fixture::new(key);
    for (step, mask) in decode_steps(input) {
        fixture.run_step(step, mask);
    }

    fixture.advance_time(Duration::from_mins(1));
    fixture.assert_no_pending_calls();
    fixture.decided_count
}

/// Returns two seeds for each key and kind of call: replies from two servers to the dispatcher, and
/// a call of a complete client. One more for each key reads the heavy hitters.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for key in TestKey::ALL {
        for kind in 0..CALL_KIND_COUNT {
            seeds.push(encode_steps([
                without_payload(Step::SelectKey(key)),
                without_payload(Step::Submit { kind }),
                (build_reply_step(1, false), vec![0; 40]),
                without_payload(Step::AdvanceTime { ms: 5 }),
                (build_reply_step(0, true), vec![0; 100]),
            ]));

            let max_length = u16::MAX;
            seeds.push(encode_steps([
                without_payload(Step::SelectKey(key)),
                (Step::CallEndToEnd { kind, max_length }, vec![0; 40]),
            ]));
        }

        let max_length = u16::MAX;
        seeds.push(encode_steps([
            without_payload(Step::SelectKey(key)),
            (Step::ReadTop { max_length }, vec![0; 150]),
        ]));
    }
    seeds
}

/// Returns a step in which `server` replies to the first call.
fn build_reply_step(server: u8, mutate_after_sealing: bool) -> Step {
    Step::Reply(ReplyStep {
        call_index: 0,
        server,
        keep_port: true,
        mutate_after_sealing,
        max_length: u16::MAX,
    })
}
