"""Callers of the executor, and checks of the replies that they receive."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass

from surefill_contracts.derive.match import FillDetail, OrderData
from surefill_executor.interface import wire
from surefill_executor.interface.requests import CallRequest
from surefill_infra.evm.values import ONE
from tests.simulation import sample_contracts, venue
from tests.simulation.accounts import CALLERS
from tests.simulation.execution import Call
from tests.simulation.journal_checker import OPEN_STATES
from tests.support.callers import CallerAction, Reply


@dataclass
class TrackedRequest:
    """One request, and the call that it must make at most once."""

    request: wire.SettlementRequest | CallRequest
    call: Call
    family: tuple = ()
    """The requests that are posted together with it."""
    is_cancelled: bool = False
    last_outcome: tuple | None = None
    """The id and terminal state that its caller last received, and when the caller sent that request."""


class Callers:
    def __init__(self, world, chain, client, journal_checker):
        self._world, self._chain, self._client, self._journal_checker = world, chain, client, journal_checker
        self._numbers, self._tracked_requests = itertools.count(1), []

    async def send_random_request(self):
        world = self._world
        match world.rng.choice(("execute", "execute", "submit", "family")):
            case "execute":
                await self._execute(self._create_request(keyless=world.draw_bool(0.4)))
            case "submit":
                await self._submit(self._create_request())
            case "family":
                parents = [self._create_request() for _ in range(world.rng.randint(1, 2))]
                family = (
                    self._create_request(depends_on=tuple(parent.request.id for parent in parents)),
                    *parents,
                )
                for tracked in family:
                    tracked.family = family
                await self._submit_all(family)

    async def repeat_requests(self):
        """After a journal rollback, repeat some of the requests that succeeded or are open."""
        world, repeats = self._world, []
        for tracked in self._tracked_requests:
            failed = tracked.is_cancelled or (tracked.last_outcome and tracked.last_outcome[1] != "success")
            if not failed and world.draw_bool(0.7):
                repeat = self._submit_all(tracked.family) if tracked.family else self._execute(tracked)
                repeats.append(world.external.spawn(repeat))
        await asyncio.gather(*repeats)

    async def settle_new_call(self):
        """Submit new calls until one succeeds."""
        while True:
            await self._execute(
                tracked := self._create_sample_call((), ("counter", "increment", [next(self._numbers)], 0))
            )
            if tracked.last_outcome and tracked.last_outcome[1] == "success":
                return
            await asyncio.sleep(0.5)

    def check_final_state(self):
        require, journal_checker, chain = self._world.require, self._journal_checker, self._chain
        for tracked in self._tracked_requests:
            request, fills = tracked.request, journal_checker.list_covered_effects(tracked.call)
            name = request.id or request.taker_order_id
            require(len(fills) <= 1, f"promise 4: {name} settled twice")
            hashes = {r.transaction.hash for e, r in chain.list_canonical_effects() if e.call == tracked.call}
            settlements = [s.row for s in journal_checker.settlements.values() if s.call == tracked.call]
            success_hashes = {row.tx_hash for row in settlements if row.state == "success"}
            is_consistent = success_hashes <= hashes and len(success_hashes) >= len(fills)
            require(is_consistent, f"{name} has {len(hashes)} fills and {len(success_hashes)} successes")
            if tracked.last_outcome:
                self._check_outcome_holds(tracked, name, bool(hashes))

    def _check_outcome_holds(self, tracked, name, has_settled):
        (id, state, sent_at), journal_checker = tracked.last_outcome, self._journal_checker
        # Cancelling a recovered settlement returns its state, but does not assign it the caller's id.
        if sent_at > (journal_checker.rolled_back_at or -1) and id in journal_checker.settlements:
            history = journal_checker.settlements[id].history
            holds = history[-1].state == state or any(event.type == "corrected" for event in history)
        elif state == "released" or journal_checker.was_reorged_beyond_depth(tracked.call):
            return
        else:
            was_repeated = (
                journal_checker.posted_at.get(name, -1) >= journal_checker.first_rolled_back_at
                or not tracked.request.id
            )
            holds = has_settled if state == "success" else not has_settled or was_repeated
        self._world.require(holds, f"promise 3: {id} was reported as {state}, which is no longer true")

    def _create_request(self, *, keyless=False, depends_on=()):
        world = self._world
        if world.plan.has_sample_calls and not keyless and world.draw_bool(0.7):
            return self._create_sample_call(
                depends_on, sample_contracts.draw_call(world.rng, next(self._numbers))
            )
        return self._create_trade(depends_on, keyless)

    def _create_sample_call(self, depends_on, call_spec):
        (contract, function, args, value), world = call_spec, self._world
        call = Call(
            sample_contracts.ADDRESSES[contract],
            sample_contracts.encode_call(contract, function, args),
            value,
        )
        by_name, as_calldata = (
            {"contract": contract, "function": function, "args": args},
            {"to": call.to, "data": call.data},
        )
        request = CallRequest(
            id=f"{function}-{next(self._numbers)}",
            value=value,
            expiry=int(world.get_time()) + 5 if world.draw_bool(0.15) else None,
            depends_on=depends_on,
            **world.rng.choice((by_name, by_name, as_calldata)),
        )
        world.event_kinds.add(f"call_{function}")
        self._tracked_requests.append(tracked := TrackedRequest(request, call))
        return tracked

    def _create_trade(self, depends_on, keyless):
        """Fill a tenth of both orders, so that a duplicate would succeed, unless that needs an id."""
        world, nonce = self._world, next(self._numbers)
        now, size = int(world.get_time()), 1 if keyless and not world.plan.fills_never_repeat else 10
        terms = {"nonce": nonce, "price": 100, "expiry": now + world.rng.choice((5, *[1800] * 5))}
        taker, taker_signature = CALLERS[0].sign_order(**terms, amount=10, is_bid=True)
        maker, maker_signature = CALLERS[1].sign_order(**terms, amount=size, is_bid=False)
        if self._tracked_requests and world.draw_bool(0.2):
            # Two settlements that each take the whole of one order: at most one can succeed.
            maker, maker_signature = CALLERS[1].sign_order(
                nonce=0, price=100, amount=1, is_bid=False, expiry=now + 1800
            )
        fill = FillDetail(filled_account=maker.subaccount_id, amount_filled=ONE, price=100 * ONE, fee=0)
        request = wire.SettlementRequest(
            id=None if keyless else f"trade-{nonce}",
            depends_on=depends_on,
            market="BASE-QUOTE",
            asset_address=venue.BASE,
            module_address=venue.MODULE,
            taker_order_id=f"taker-{nonce}",
            maker_order_id=f"maker-{nonce}",
            actions=(taker, maker),
            signatures=(taker_signature, maker_signature),
            order_data=OrderData(taker_account=taker.subaccount_id, taker_fee=0, fill_details=(fill,)),
        )
        self._tracked_requests.append(
            tracked := TrackedRequest(request, Call(venue.MATCHING, request.calldata(), 0))
        )
        return tracked

    async def _execute(self, tracked):
        """Act as a deployed engine: post until it may finalize or release, and sometimes disconnect."""
        world, request = self._world, tracked.request
        path = "/v1/calls" if isinstance(request, CallRequest) else "/execute"
        body = request.model_dump_json(exclude_none=True).encode()
        while True:
            sent_at, live_ids_before = world.loop.now, self._find_live_ids(tracked)
            params = {"wait_ms": world.rng.choice((500, 3000, 60_000))}
            post_task = asyncio.create_task(self._post(path, body, params))
            if world.faults_enabled and world.draw_bool(0.25):
                await asyncio.sleep(world.rng.choice((0, 0.1)))
                await world.yield_randomly(60)
                world.record_event("caller_disconnected", request.id)
                post_task.cancel()
            await asyncio.wait([post_task])
            if not post_task.cancelled() and (reply := post_task.result()):
                self._check_reply(tracked, reply, live_ids_before, sent_at)
                if reply.caller_action is not CallerAction.KEEP:
                    return
            await asyncio.sleep(0.5)

    async def _post(self, path, body, params):
        with contextlib.suppress(OSError):
            async with self._client.send("POST", path, params=params, data=body) as reply:
                return Reply(reply.status, reply.body.decode(), {})
        return None

    def _find_live_ids(self, tracked):
        """Return the ids under which the call has settled or still can."""
        journal_checker = self._journal_checker
        settlements = (s for s in journal_checker.settlements.values() if s.call == tracked.call)
        live = {
            s.id
            for s in settlements
            if all(e.state in (*OPEN_STATES, "success") for e in (*s.history, s.row))
        }
        return live | (
            {"a lost settlement"} if journal_checker.could_settle_from_a_lost_journal(tracked.call) else set()
        )

    def _check_reply(self, tracked, reply, live_ids_before, sent_at):
        state, require = reply.body.get("state"), self._world.require
        expected = (
            CallerAction.FINALIZE
            if state == "success"
            else CallerAction.KEEP
            if state in OPEN_STATES
            else CallerAction.RELEASE
        )
        require(
            reply.caller_action is expected,
            f"promise 7: a deployed caller would {reply.caller_action.value} on {reply.text}",
        )
        if state is None:
            require(reply.status >= 500, f"a valid request got {reply.status} {reply.text}")
            live = live_ids_before & self._find_live_ids(tracked)
            require(not live, f"promise 3: {reply.text} tells the caller to release {live}")
        else:
            self._record_outcome(tracked, reply["id"], state, sent_at)

    async def _submit(self, tracked):
        """Post once. Cancel the id if there is no reply, and sometimes if there is one."""
        world, request = self._world, tracked.request
        response = await self._client.submit([request])
        if isinstance(response, wire.Submitted) and world.draw_bool(0.6):
            return
        await asyncio.sleep(world.rng.choice((0, 0, 0.1, 1)) + world.plan.cancel_delay_s)
        await world.yield_randomly(60)
        tracked.is_cancelled, sent_at = True, world.loop.now
        record = await world.retry_until_type(lambda: self._client.cancel(request.id), wire.SettlementRecord)
        self._record_outcome(tracked, record.id, record.state, sent_at)

    async def _submit_all(self, tracked_requests):
        requests, sent_at = [tracked.request for tracked in tracked_requests], self._world.loop.now
        response = await self._world.retry_until_type(lambda: self._client.submit(requests), wire.Submitted)
        for tracked, settlement in zip(tracked_requests, response.settlements, strict=True):
            self._record_outcome(tracked, settlement.id, settlement.state, sent_at)

    def _record_outcome(self, tracked, id, state, sent_at):
        if state not in OPEN_STATES:
            self._world.require(
                self._journal_checker.has_reported(id, state), f"promise 6: {id} was never {state}"
            )
            tracked.last_outcome = id, state, sent_at
