//! Logs refusals, outages and evaluation errors, throttled so that a request flood cannot flood the
//! log.

mod fields;
mod refusals;
mod throttled;

pub use fields::{LoggedRequest, RequestLogFields};
pub use throttled::ThrottledLog;
