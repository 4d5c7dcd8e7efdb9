//! The check for a node that sheds load.

use super::finding::{Cause, Finding};
use super::observation::Observation;

/// Reports a fault if the node is shedding a tenant's requests, or if it shed or expired datagrams
/// between the two fetches of its status.
pub fn check_overload(observation: &Observation) -> Option<Finding> {
    let status = observation.status()?;
    let drop_counts = Option::zip(
        observation.count_new_datagrams("shed"),
        observation.count_new_datagrams("expired"),
    );
    let most_shed_tenant = status
        .tenants
        .iter()
        .filter_map(|tenant| Some((&tenant.name, tenant.admit_fraction?)))
        .filter(|&(_, fraction)| fraction < 1.0)
        .min_by(|(_, left), (_, right)| left.total_cmp(right));
    if drop_counts.is_none_or(|counts| counts == (0, 0)) && most_shed_tenant.is_none() {
        return None;
    }

    let mut text = format!("{} is overloaded: ", observation.endpoint);
    if let Some((shed_count, expired_count)) = drop_counts {
        text += &format!(
            "during this check {shed_count} datagrams were shed and {expired_count} expired, and "
        );
    }
    text += &format!(
        "its queue delay is {:.1} ms",
        status.queue_delay_us as f64 / 1e3
    );
    if let Some((name, fraction)) = most_shed_tenant {
        let percent = (fraction * 100.0).floor();
        text += &format!("; it admits {percent}% of the requests of tenant {name:?}");
    }
    Some(Finding::fault(Cause::Overloaded, text))
}
