"""Prints the last 50 readings, then new ones. Arguments: HOST PORT"""

import sys

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode


def subscribe(client: Client, *_: object) -> None:
    client.subscribe("$replay/last-50/sensor/+/temp", qos=1)


def check(_client: Client, _userdata: object, _packet_id: int, reasons: list[ReasonCode], properties: object) -> None:
    if reasons[0].is_failure:
        sys.exit(f"refused: {reasons[0]} {properties}")


def show(_client: Client, _userdata: object, message: MQTTMessage) -> None:
    properties = dict(getattr(message.properties, "UserProperty", []))
    print(properties["replay-offset"], message.topic, message.payload.decode(), flush=True)


client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
client.on_connect = subscribe
client.on_subscribe = check
client.on_message = show
client.connect(sys.argv[1], int(sys.argv[2]))
client.loop_forever()
