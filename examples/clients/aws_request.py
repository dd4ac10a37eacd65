"""Counts a boot in the device's own key, and prints the reply. Arguments: HOST PORT"""

import json
import sys
from concurrent.futures import Future

from awscrt.mqtt import QoS

from aws_device import connect

reply: Future[bytes] = Future()
connection = connect(sys.argv[1], int(sys.argv[2]), on_message=lambda payload, **_: reply.set_result(payload))
subscribed, _packet_id = connection.subscribe("reply/sensor-1", QoS.AT_LEAST_ONCE)
subscribed.result()

request = {"key": "devices/sensor-1/boots", "by": 1, "replyTo": "reply/sensor-1"}
connection.publish("$request/kv/add", json.dumps(request), QoS.AT_LEAST_ONCE)
print(reply.result(timeout=30).decode())
connection.disconnect().result()
