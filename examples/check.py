"""Asks rategate whether alice may place an order: python3 check.py [HOST:PORT].

The service needs --http-addr 127.0.0.1:8080.
"""

import json
import sys
from http.client import HTTPConnection


def main(address: str = "127.0.0.1:8080") -> None:
    # Keep the connection for further calls.
    connection = HTTPConnection(address, timeout=5)
    call = {"route": "orders", "key": "alice"}
    connection.request("POST", "/v1/check", json.dumps(call))
    answer = json.load(connection.getresponse())

    if "error" in answer:
        sys.exit(answer["error"])
    elif answer["allowed"]:
        print(f"allowed, {answer['remaining']} left")
    elif answer["retry_after"] is not None:
        print(f"denied, retry in {answer['retry_after']}s")
    else:
        print("denied")


if __name__ == "__main__":
    main(*sys.argv[1:])
