"""Drives the official Python client for python_adapter.rs.

Usage: driver.py UNIT_MS ID,IP,PORT...

Reads one command per line from stdin, and writes one response per line to stdout:

    check NAME WINDOW_MS LIMIT
    guard NAME THRESHOLD_MS TTL_MS MAX_SAMPLES MIN_SAMPLES
    report NAME LATENCY_MS TTL_MS MAX_SAMPLES MIN_SAMPLES

The response is `True`, `False`, or `status N` if the call got no decision.
"""

import os
import socket
import sys

import ratelimitly as rl
from ratelimitly.discovery import ServerEndpoint


def parse_endpoint(server: str) -> ServerEndpoint:
    server_id, ip, port = server.split(",")
    host_name = f"s-{server_id}.fleet.test"
    return ServerEndpoint(socket.AF_INET, (ip, int(port)), int(server_id), host_name)


def create_client(unit_ms: str, *servers: str) -> rl.RateLimitlyClient:
    endpoints = [parse_endpoint(server) for server in servers]
    return rl.RateLimitlyClient(
        os.environ["RATELIMITLY_AUTH_KEY"],
        dns_srv="fleet.test",
        policy=rl.default_request_policy(int(unit_ms)),
        # The default resolver would query the system's name server for the SRV targets.
        resolver=lambda _domain: endpoints,
    )


def run_command(
    client: rl.RateLimitlyClient, command: str, name: str, *arguments: str
) -> str:
    numbers = [int(argument) for argument in arguments]

    if command == "check":
        window_ms, limit = numbers
        bucket_id = rl.r_client_derive_bucket_id(name, window_ms, limit)
        resource = rl.ResourceRequest(bucket_id, window_ms, limit, 1)
        status, result = client.check_rate_limit([resource], metrics_label="python")
    else:
        value_ms, *tracker_settings = numbers
        tracker_id = rl.r_client_derive_latency_tracker_id(name, *tracker_settings)
        if command == "report":
            sample = rl.ServiceLatencyReport(tracker_id, value_ms, *tracker_settings)
            return str(client.report_latency([sample]) == rl.RCLIENT_OK)
        guard = rl.LatencyGuard(tracker_id, value_ms, *tracker_settings)
        status, result = client.check_rate_limit(guards=[guard])

    return f"status {status}" if result is None else str(result.success)


def main() -> None:
    with create_client(*sys.argv[1:]) as client:
        for line in sys.stdin:
            print(run_command(client, *line.split()), flush=True)


if __name__ == "__main__":
    main()
