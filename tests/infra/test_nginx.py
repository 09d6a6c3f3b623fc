"""Both services behind a real nginx."""

import asyncio

from tests.matcher.running import SYMBOL, RunningMatcher
from tests.operations.support import DEPLOY
from tests.support.ports import reserve_port
from tests.support.servers import run_nginx
from tests.support.waiting import TIMEOUT_S


async def test_events_and_the_websocket_pass_through_nginx(cluster):
    exchange = await RunningMatcher.open(cluster)
    executor, matcher = exchange.executor, exchange.matcher
    with reserve_port() as plain, reserve_port() as to_executor, reserve_port() as to_matcher:
        servers = (DEPLOY / "nginx.conf").read_text()
        ports = {9081: to_executor, 9080: to_matcher}
        ports |= {8081: executor.settings["PORT"], 8080: matcher.settings["PORT"]}
        for documented, port in ports.items():
            servers = servers.replace(f":{documented};", f":{port};")
        servers += f"server {{ listen 127.0.0.1:{plain}; location / {{ proxy_pass {executor.url}; }} }}"
        with run_nginx(servers, plain):
            matcher.url = f"http://127.0.0.1:{to_matcher}"
            async with asyncio.timeout(TIMEOUT_S), matcher.session.ws_connect(f"{matcher.url}/v1/ws") as ws:
                await ws.send_json({"op": "subscribe", "channel": "book", "symbol": SYMBOL})
                while (await ws.receive_json())["type"] != "snapshot":
                    pass
                await exchange.place_pair()
                assert (await ws.receive_json())["asks"]
                for port in (plain, to_executor):
                    executor.url = f"http://127.0.0.1:{port}"
                    # Read only the first bytes of the stream, which would never fill a buffer.
                    async with executor.session.get(f"{executor.url}/v1/events?after=0") as feed:
                        assert (await feed.content.readuntil(b"event: success")).startswith(b": open")
