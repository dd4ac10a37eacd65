"""Connects as sensor-1, with the files of `caddis cert --client sensor-1`."""

from collections.abc import Callable

from awscrt.mqtt import Connection
from awsiot.mqtt_connection_builder import mtls_from_path


def connect(host: str, port: int, on_message: Callable[..., None]) -> Connection:
    connection = mtls_from_path(
        endpoint=host,
        port=port,
        ca_filepath="certs/ca.crt",
        cert_filepath="certs/sensor-1.crt",
        pri_key_filepath="certs/sensor-1.key",
        client_id="sensor-1",
        clean_session=True,
        enable_metrics_collection=False,
    )
    connection.on_message(on_message)
    connection.connect().result()
    return connection
