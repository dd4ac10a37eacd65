"""Prints the last 50 readings, then new ones. Arguments: HOST PORT"""

import sys

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion


def subscribe(client: Client, *_: object) -> None:
    client.subscribe("$replay/last-50/sensor/+/temp", qos=1)


def show(_client: Client, _userdata: object, message: MQTTMessage) -> None:
    properties = dict(getattr(message.properties, "UserProperty", []))
    print(properties["replay-offset"], message.topic, message.payload.decode(), flush=True)


client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
client.on_connect = subscribe
client.on_message = show
client.connect(sys.argv[1], int(sys.argv[2]))
client.loop_forever()
