//! Counts a call's charges in the fleet, within a fraction of Envoy's timeout.

use std::time::Duration;

use futures_util::future::join_all;
use r_client::{
    Bucket, BucketStatus, Client, Decision, InvalidRequest, OnOutage, Policy, RequestRef,
};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::Status;

use crate::bucket_name::format_public_name;
use crate::charges::{Backend, Charges, Usage, Usages};

/// The default timeout of Envoy's rate limit filter.
pub const DEFAULT_ENVOY_TIMEOUT: Duration = Duration::from_millis(20);

/// The number of buckets that fit one datagram in every dialect, whatever their amounts.
const BUCKETS_PER_DATAGRAM: usize = 16;

/// The timeouts that fit within Envoy's timeout. The examples are for its default, 20 ms.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The client's policy. A call waits 3 ms for a failed oldest node, and 9 ms for any node,
    /// after at most 3 ms in the send queue.
    pub policy: Policy,
    /// The maximum duration of a call that needs several requests to the fleet: 15 ms.
    pub deadline: Duration,
}

impl Timeouts {
    /// Derives the timeouts from `envoy_timeout`. The policy's unit is at most `max_unit`.
    pub fn new(envoy_timeout: Duration, max_unit: Duration) -> Self {
        let unit = (envoy_timeout / 20 * 3)
            .min(max_unit)
            .max(Duration::from_millis(1));
        let deadline = envoy_timeout / 4 * 3;
        let mut policy = Policy {
            unit,
            ..Policy::default()
        };
        policy.max_queue_time = deadline
            .saturating_sub(policy.horizon() + unit)
            .min(policy.max_queue_time)
            .max(unit);
        Self { policy, deadline }
    }
}

/// The effect of a call's admission requests on one bucket.
#[derive(Clone, Copy, PartialEq)]
enum Admission {
    NotGranted,
    Charged,
    /// `on_outage: allow` applied.
    GrantedWithoutCharge,
}

/// The backend that stores counts in the fleet.
pub struct FleetBackend {
    client: Client,
    deadline: Duration,
}

impl FleetBackend {
    /// Creates a backend from the [`Timeouts`] `deadline` and a `client` with their policy.
    pub fn new(client: Client, deadline: Duration) -> Self {
        Self { client, deadline }
    }

    /// Returns the client.
    pub fn get_client(&self) -> &Client {
        &self.client
    }

    /// Applies `charges` in a task of their own, which neither the deadline nor Envoy cancels.
    /// Returns `None` at the deadline.
    async fn apply_in_task(&self, charges: &Charges) -> Option<Result<Usages, InvalidRequest>> {
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(apply_to_completion(
            self.client.clone(),
            charges.clone(),
            sender,
        ));
        timeout(self.deadline, receiver).await.ok()?.ok()
    }
}

impl Backend for FleetBackend {
    async fn apply_charges(&self, charges: &Charges) -> Result<Usages, Status> {
        let mut usages = build_outage_usages(charges);
        let is_cancel_safe = charges.forced_indexes.is_empty()
            && charges.credits.is_empty()
            && charges.buckets.len() <= BUCKETS_PER_DATAGRAM;

        let result = if is_cancel_safe {
            let mut admissions = [Admission::NotGranted; BUCKETS_PER_DATAGRAM];
            let decision = decide_charges(&self.client, charges, &mut usages, &mut admissions);
            let result = timeout(self.deadline, decision).await;
            match result {
                Ok(Err(cause)) => Err(cause),
                Ok(Ok(())) | Err(_) => Ok(usages),
            }
        } else {
            let result = Box::pin(self.apply_in_task(charges)).await;
            result.unwrap_or(Ok(usages))
        };
        result.map_err(|cause| Status::invalid_argument(cause.to_string()))
    }
}

/// Decides `charges` and sends the result to `sender`. Then charges the forced buckets that the
/// decision did not, and credits the other buckets that it charged but must not count.
async fn apply_to_completion(
    client: Client,
    charges: Charges,
    sender: oneshot::Sender<Result<Usages, InvalidRequest>>,
) {
    let decide_and_correct = async {
        let mut usages = build_outage_usages(&charges);
        let mut admissions = vec![Admission::NotGranted; charges.buckets.len()];
        if let Err(cause) = decide_charges(&client, &charges, &mut usages, &mut admissions).await {
            let _ = sender.send(Err(cause));
            return;
        }

        let mut record_indexes = charges.forced_indexes.clone();
        record_indexes.retain(|&index| admissions[index] == Admission::NotGranted);
        let mut credit_indexes = charges.list_uncounted_indexes(&usages);
        credit_indexes.retain(|&index| admissions[index] == Admission::Charged);

        for &index in &record_indexes {
            let cost = charges.costs[index];
            usages[index].remaining = usages[index].remaining.saturating_sub(cost);
        }
        // The corrections can time out, so the result does not wait for them.
        let _ = sender.send(Ok(usages));

        let records = charges.select_buckets(&record_indexes);
        let credits = charges.select_buckets(&credit_indexes);
        tokio::join!(
            record_buckets(&client, &records),
            credit_buckets(&client, &credits)
        );
    };
    // The credits are sent first, so the decision includes them.
    tokio::join!(biased; credit_buckets(&client, &charges.credits), decide_and_correct);
}

/// Charges each descriptor that is within its limits, unless the call is refused, and updates
/// `usages` and `admissions` after each reply. If the call needs several datagrams, other buckets
/// can be charged too.
async fn decide_charges(
    client: &Client,
    charges: &Charges,
    usages: &mut [Usage],
    admissions: &mut [Admission],
) -> Result<(), InvalidRequest> {
    let store_result = |index: usize, usage: Usage, admission: Admission| {
        usages[index] = usage;
        admissions[index] = admission;
    };
    let label = charges.get_label();
    let mut is_granted = admit_buckets(client, label, &charges.buckets, store_result).await?;

    // Only shadow or quota descriptors refused, so the others are decided without them. Each
    // iteration has fewer descriptors.
    while !is_granted && !charges.is_refused(usages) {
        let mut indexes = charges.list_passing_indexes(usages);
        indexes.retain(|&index| admissions[index] == Admission::NotGranted);
        let buckets = charges.select_buckets(&indexes);
        let store_result = |position: usize, usage: Usage, admission: Admission| {
            usages[indexes[position]] = usage;
            admissions[indexes[position]] = admission;
        };
        is_granted = Box::pin(admit_buckets(client, label, &buckets, store_result)).await?;
    }
    Ok(())
}

/// Returns whether all `buckets` are granted, and calls `store_result` for each index. The buckets
/// of one datagram are granted or refused together.
async fn admit_buckets(
    client: &Client,
    label: &str,
    buckets: &[Bucket],
    mut store_result: impl FnMut(usize, Usage, Admission),
) -> Result<bool, InvalidRequest> {
    if buckets.len() > BUCKETS_PER_DATAGRAM {
        return Box::pin(admit_in_chunks(client, label, buckets, store_result)).await;
    }
    let decision = client.admit(build_request(label, buckets)).await?;
    track_names(client, buckets, &decision);
    let is_granted = decision.is_granted();
    for (index, status) in decision.buckets().iter().enumerate() {
        let admission = classify_admission(is_granted, status);
        store_result(index, convert_status(status), admission);
    }
    Ok(is_granted)
}

/// Like [`admit_buckets`], with one request for each datagram.
async fn admit_in_chunks(
    client: &Client,
    label: &str,
    buckets: &[Bucket],
    mut store_result: impl FnMut(usize, Usage, Admission),
) -> Result<bool, InvalidRequest> {
    let chunks = buckets.chunks(BUCKETS_PER_DATAGRAM);
    chunks
        .clone()
        .try_for_each(|chunk| client.validate(build_request(label, chunk)))?;
    let results = join_all(chunks.map(|chunk| client.admit(build_request(label, chunk)))).await;
    let decisions = results.into_iter().collect::<Result<Vec<_>, _>>()?;

    for (chunk_index, decision) in decisions.iter().enumerate() {
        track_names(
            client,
            &buckets[chunk_index * BUCKETS_PER_DATAGRAM..],
            decision,
        );
        for (offset, status) in decision.buckets().iter().enumerate() {
            let index = chunk_index * BUCKETS_PER_DATAGRAM + offset;
            let admission = classify_admission(decision.is_granted(), status);
            store_result(index, convert_status(status), admission);
        }
    }
    Ok(decisions.iter().all(|decision| decision.is_granted()))
}

fn build_request<'a>(label: &'a str, buckets: &'a [Bucket]) -> RequestRef<'a> {
    RequestRef {
        buckets,
        label: Some(label),
        ..RequestRef::default()
    }
}

/// With `report_keys`, counts each of `buckets` that `decision` has in the client's table of names.
fn track_names(client: &Client, buckets: &[Bucket], decision: &Decision) {
    if client.reports_keys() {
        for (bucket, status) in buckets.iter().zip(decision.buckets()) {
            client.track_bucket_name(bucket, status, || Box::new(format_public_name));
        }
    }
}

fn classify_admission(is_granted: bool, status: &BucketStatus) -> Admission {
    if !is_granted {
        Admission::NotGranted
    } else if status.fallback == Some(OnOutage::Allow) {
        Admission::GrantedWithoutCharge
    } else {
        Admission::Charged
    }
}

/// Charges each bucket's tokens, even past its limit.
async fn record_buckets(client: &Client, buckets: &[Bucket]) {
    let chunks = buckets.chunks(BUCKETS_PER_DATAGRAM);
    join_all(chunks.map(|chunk| client.record(chunk))).await;
}

/// Subtracts each bucket's tokens. If the fleet does not reply, the tokens stay counted.
async fn credit_buckets(client: &Client, buckets: &[Bucket]) {
    let chunks = buckets.chunks(BUCKETS_PER_DATAGRAM);
    join_all(chunks.map(|chunk| client.credit(chunk))).await;
}

fn convert_status(status: &BucketStatus) -> Usage {
    let is_over = status.refused.is_some();
    let reset_after = if is_over {
        status.retry_after
    } else {
        status.empty_after
    };
    Usage {
        is_over,
        remaining: status.remaining,
        reset_after: reset_after.filter(|duration| !duration.is_zero()),
    }
}

/// Returns the usages that apply if there is no decision at the deadline.
fn build_outage_usages(charges: &Charges) -> Usages {
    let build_usage = |(bucket, &refuses_on_outage): (&Bucket, &bool)| Usage {
        is_over: refuses_on_outage,
        remaining: bucket.limit(),
        reset_after: Some(Duration::from_secs(1)),
    };
    charges
        .buckets
        .iter()
        .zip(&charges.refuses_on_outage)
        .map(build_usage)
        .collect()
}
