"""Prints the device's commands of the last hour, then new ones. Arguments: HOST PORT"""

import sys
import threading

from awscrt.mqtt import QoS

from aws_device import connect


def show(topic: str, payload: bytes, **_: object) -> None:
    print(topic, payload.decode(), flush=True)


connection = connect(sys.argv[1], int(sys.argv[2]), on_message=show)
subscribed, _packet_id = connection.subscribe("$replay/1h/devices/sensor-1/commands/#", QoS.AT_LEAST_ONCE)
subscribed.result()  # This fails if the broker keeps no history of these topics.
threading.Event().wait()
