"""Adds 1 to a key, and prints the reply. Arguments: HOST PORT"""

import json
import sys
import uuid

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

CLIENT_ID = uuid.uuid4().hex


def ask(client: Client, *_: object) -> None:
    properties = Properties(PacketTypes.PUBLISH)
    properties.ResponseTopic = f"reply/{CLIENT_ID}"
    client.subscribe(f"reply/{CLIENT_ID}", qos=1)
    client.publish("$request/kv/add", json.dumps({"key": "visits", "by": 1}), qos=1, properties=properties)


def show(client: Client, _userdata: object, reply: MQTTMessage) -> None:
    print(reply.payload.decode())
    client.disconnect()


client = Client(CallbackAPIVersion.VERSION2, CLIENT_ID, protocol=MQTTv5)
client.on_connect = ask
client.on_message = show
client.connect(sys.argv[1], int(sys.argv[2]))
client.loop_forever()
