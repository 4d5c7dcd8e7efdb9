// The JSON that the console's API returns. Each type mirrors a Rust type in `r-ctl`'s `console`
// module, `r_client::top` or `r_rules::explain`, without the fields that the page does not use.

export interface State {
  fleet: Reading<{ nodes: FleetNode[]; tenant: Tenant | null }> | null;
  history: { time_ms: number; rates: Rates | null }[];
  top: Reading<Top> | null;
  doctor: Reading<Finding[]> | null;
  is_doctor_running: boolean;
  has_rules: boolean;
  rules_error: string | null;
}

export interface Reading<Value> {
  time_ms: number;
  value: Value | null;
  error: string | null;
}

export interface Tenant {
  name: string;
  grants_all: boolean;
}

export interface Rates {
  granted: number;
  refused: number;
  shed: number;
}

export interface FleetNode {
  server_id: string | null;
  address: string;
  state: "serving" | "cold" | "catching_up" | "loading" | "rejected" | "unreachable";
  is_oldest: boolean;
  version: string | null;
  uptime_ms: number | null;
  peers: { serving: number; known: number } | null;
  rates: Rates | null;
  error: string | null;
}

export interface Finding {
  level: "ok" | "warning" | "fault";
  text: string;
  remedy: string | null;
}

export interface Top {
  refused: BucketRow[];
  busiest: BucketRow[];
  guards: GuardRow[];
  window_ms: number;
  totals: { checks: number; refusals: number };
}

export interface BucketRow {
  id: string;
  name: string | null;
  count: number;
  share: number;
  label: string | null;
  kind: "sliding" | "period" | "lease";
  limit: number;
  window_ms: number;
  lockout: { duration_ms: number } | null;
}

export interface GuardRow {
  id: string;
  name: string | null;
  label: string | null;
  threshold_ms: number;
  latency_ms: number;
  checks: number;
  refusals: number;
}

export type Selector = { search: string; rule?: string } | { row_id: string };

export interface Details {
  search: string | null;
  explanation: Explanation | null;
  bucket: BucketUsage | null;
  matching_rows: BucketRow[];
  hint: string | null;
}

export interface BucketUsage {
  limit: number;
  window_ms: number;
  used: number;
  remaining: number;
  empty_after_ms: number;
}

export interface Explanation {
  verdict: "unknown" | "not_throttled" | "possibly_throttled" | "throttled";
  throttled_by: Throttle[];
  rules: RuleReport[];
}

export interface Throttle {
  rule: string;
  limit: string | null;
  retry_after_ms: number | null;
  condition: string | null;
}

export interface RuleReport {
  name: string;
  state: "applies" | "needs_parts" | "no_match" | "exempt" | "off" | "invalid_request";
  reason: string;
  shadow: boolean;
  missing_parts: string[];
  tiers: TierReport[];
  unused_plans: string[];
  guard: { threshold_ms: number; usage: { latency_ms: number; refuses: boolean } } | null;
}

export interface TierReport {
  source: "rule" | "plan" | "override" | "preflight";
  plans: string[];
  unlimited: boolean;
  limits: LimitReport[];
}

export type LimitReport = {
  name: string;
  route: string | null;
  scope: "caller" | "address" | "shared";
  limit: number;
  cost: number;
  usage: Usage;
} & (
  | { kind: "sliding"; window_ms: number }
  | { kind: "calendar"; period: string; time_zone: string }
  | { kind: "slots" }
);

export interface Usage {
  used: number;
  remaining: number;
  debt: number;
  refuses: boolean;
  retry_after_ms: number | null;
  empty_after_ms: number;
  locked_out_ms: number | null;
}

/** A reset that the drawer offers. */
export interface ResetAction {
  selector: Selector;
  /** Whose usage is reset. */
  subject: string;
  /** A description of each affected limit. */
  limits: string[];
}
