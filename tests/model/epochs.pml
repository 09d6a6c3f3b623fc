/* The epoch protocol of docs/guarantees.md, for one settlement id. The property: the id runs at most once.
 *
 * The network keeps every signed transaction, and may mine it at any time. An unconfirmed block may be
 * reorganized, and instances read blocks late. The journal may be replaced by an earlier copy, by an empty one,
 * or by the one that an earlier rollback replaced, whether or not instances are running. The caller posts the id
 * again whenever the journal lacks it.
 *
 * Each step of an instance is one commit, and is named after the function that makes it.
 * test_epochs.py defines the bounds. Defining a macro WITHOUT_* removes one rule.
 *
 *   KEYS       1 or 2
 *   WINDOW     a reservation's limit minus its nonce, on key 0. It is 2 on key 1
 *   NONCES     of key 0. Key 1 has 3
 *   DEPTH      1 if a block can be reorganized before it is confirmed, or 0
 *   EPOCHS     per key, at most 4
 *   STOPS      crashes, clean stops and takeovers from a running instance, in total
 *   ROLLBACKS
 */

#define INSTANCES 2
#define NOBODY INSTANCES
#define NONCE_COUNT (key == 0 -> NONCES : 3)
#define RESERVED_COUNT (key == 0 -> WINDOW : 2)

/* A transaction is a number from 1 to 3 * EPOCHS, and a set of them is a bit mask. */
#define FENCE 0              /* a no-op that reserves nothing */
#define RESERVE 1            /* a no-op that does, or a call for another id */
#define CALL 2
#define TX(epoch, kind) (1 + 3 * (epoch) + (kind))
#define EPOCH_OF(tx) (((tx) - 1) / 3)
#define KIND_OF(tx) (((tx) - 1) % 3)
#define LIMIT_OF(tx, nonce) ((nonce) + (KIND_OF(tx) == FENCE -> 1 : RESERVED_COUNT))
#define HAS(mask, index) (((mask) >> (index)) & 1)
#define MAX(a, b) ((a) > (b) -> (a) : (b))

typedef KeyOnChain {
    short pooled[NONCES];    /* every transaction ever signed for each unconfirmed nonce */
    byte mined[NONCES];
    byte confirmed_count;
    byte epoch_count         /* stands for random epoch ids: none is used twice */
}

typedef KeyInJournal {
    byte owner = NOBODY;     /* the instance that holds the lease */
    byte epoch;              /* the owner's */
    byte closed_epochs;
    byte open_tx[NONCES];    /* what the journal has signed for each nonce that it has not read */
    byte next_nonce;
    byte read_count;
    byte own_count;          /* 1 + the nonce of the epoch's last confirmed transaction */
    byte own_limit;          /* the limit that this transaction declares */
    byte fence_limit;
    byte min_fence_limit;
    bool is_unread = true
}

mtype = { QUEUED, SIGNED, SETTLED };

typedef Journal {
    KeyInJournal keys[KEYS];
    mtype settlement = QUEUED
}

KeyOnChain chain[KEYS];
byte run_count;

Journal journal, backup;     /* `backup` is an empty journal until a copy is made */
bool has_copy;
bool is_down[INSTANCES];
bool wrote_since_copy[INSTANCES];
byte stop_count, rollback_count;

hidden Journal scratch, new_journal;
hidden byte k, n, tx;

#define C chain[key]
#define J journal.keys[key]

inline copy_journal(target, source) {
    for (k : 0 .. KEYS - 1) {
        target.keys[k].owner = source.keys[k].owner;
        target.keys[k].epoch = source.keys[k].epoch;
        target.keys[k].closed_epochs = source.keys[k].closed_epochs;
        for (n : 0 .. NONCES - 1) {
            target.keys[k].open_tx[n] = source.keys[k].open_tx[n]
        }
        target.keys[k].next_nonce = source.keys[k].next_nonce;
        target.keys[k].read_count = source.keys[k].read_count;
        target.keys[k].own_count = source.keys[k].own_count;
        target.keys[k].own_limit = source.keys[k].own_limit;
        target.keys[k].fence_limit = source.keys[k].fence_limit;
        target.keys[k].min_fence_limit = source.keys[k].min_fence_limit;
        target.keys[k].is_unread = source.keys[k].is_unread
    }
    target.settlement = source.settlement
}

inline give_up_leases(instance) {
    for (k : 0 .. KEYS - 1) {
        if
        :: journal.keys[k].owner == instance -> journal.keys[k].owner = NOBODY
        :: else
        fi
    }
}

/* The highest limit that the journal has read of any other epoch that is not closed. */
inline update_fence_limit() {
    J.fence_limit = 0;
#ifndef WITHOUT_FENCE
    for (n : 0 .. J.read_count - 1) {
        tx = C.mined[n];
        if
        :: tx && EPOCH_OF(tx) != J.epoch && !HAS(J.closed_epochs, EPOCH_OF(tx)) ->
            J.fence_limit = MAX(J.fence_limit, LIMIT_OF(tx, n))
        :: else
        fi
    }
#endif
    skip
}

inline sign(kind) {
    J.open_tx[J.next_nonce] = TX(J.epoch, kind);
    C.pooled[J.next_nonce] = C.pooled[J.next_nonce] | (J.next_nonce >= C.confirmed_count) << TX(J.epoch, kind);
    J.next_nonce++
}

inline read_next_nonce() {
    tx = C.mined[J.read_count];
    if
    :: KIND_OF(tx) == CALL -> journal.settlement = SETTLED
    :: KIND_OF(tx) != CALL && KIND_OF(J.open_tx[J.read_count]) == CALL && journal.settlement == SIGNED ->
        journal.settlement = QUEUED
    :: else
    fi;
    if
    :: tx == J.open_tx[J.read_count] && EPOCH_OF(tx) == J.epoch ->
        J.own_count = J.read_count + 1;
        J.own_limit = LIMIT_OF(tx, J.read_count)
#ifndef WITHOUT_REOPENING
    :: tx != J.open_tx[J.read_count] -> J.closed_epochs = J.closed_epochs & ~(1 << EPOCH_OF(tx))
#endif
    :: else
    fi;
    J.open_tx[J.read_count] = 0;
    J.read_count++;
    J.next_nonce = MAX(J.next_nonce, J.read_count);
    update_fence_limit()
}

#define FENCE_LIMIT MAX(J.fence_limit, J.min_fence_limit)
#define IS_FENCED (J.own_count >= MAX(1, FENCE_LIMIT))
#define LAST_OPEN_TX (J.next_nonce > 0 -> J.open_tx[J.next_nonce - 1] : 0)
#define IS_IN_FLIGHT (LAST_OPEN_TX && EPOCH_OF(LAST_OPEN_TX) == J.epoch && J.next_nonce >= FENCE_LIMIT)
/* The instances are interchangeable, so instance 0 takes key 0 first. */
#define IS_MIRROR_IMAGE (self == 1 && key == 0 && C.epoch_count == 0)
#define OWNS_KEY (J.owner == self && !is_down[self])

#ifdef WITHOUT_RESERVATION
#define IS_RESERVED true
#else
#define IS_RESERVED (J.next_nonce < J.own_limit)
#endif

#ifdef WITHOUT_OTHER_KEYS
#define IS_HISTORY_READ (!J.is_unread)
#else
#define IS_HISTORY_READ (!journal.keys[0].is_unread && !journal.keys[KEYS - 1].is_unread)
#endif

#ifdef WITHOUT_CLOSE_CHECK
#define IS_JOURNAL_COMPLETE true
#else
#define IS_JOURNAL_COMPLETE (!J.is_unread)
#endif

#ifdef WITHOUT_DEPTH
#define READABLE_COUNT (C.confirmed_count + (C.confirmed_count < NONCES && C.mined[C.confirmed_count]))
#else
#define READABLE_COUNT C.confirmed_count
#endif

#define MAY_SIGN_CALL (journal.settlement == QUEUED && IS_HISTORY_READ && IS_FENCED && IS_RESERVED)

/* One instance's work on one key. */
proctype KeyWorker(byte self; byte key) {
end:
    do
    :: d_step { /* epochs.take_over: of a free lease, or from an instance that has stopped renewing it */
        !is_down[self] && J.owner != self && C.epoch_count < EPOCHS &&
            (J.owner == NOBODY || stop_count < STOPS) && !IS_MIRROR_IMAGE ->
        stop_count = stop_count + (J.owner != NOBODY);
        J.closed_epochs = J.closed_epochs | (IS_JOURNAL_COMPLETE -> (1 << C.epoch_count) - 1 : 0);
        J.owner = self;
        J.epoch = C.epoch_count;
        C.epoch_count++;
        J.own_count = 0;
        J.own_limit = 0;
        update_fence_limit();
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* epochs.store_no_ops: to fence, or to renew an exhausted reservation */
        OWNS_KEY && MAX(J.next_nonce + 1, FENCE_LIMIT) <= NONCE_COUNT && !IS_IN_FLIGHT &&
            !(IS_FENCED && J.next_nonce < J.own_limit) ->
        do
        :: J.next_nonce + 1 < FENCE_LIMIT -> sign(FENCE)
        :: else -> break
        od;
        sign(RESERVE);
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* epochs.complete_fence */
        OWNS_KEY && J.is_unread && IS_FENCED ->
        J.is_unread = false;
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* signing.store, for another id */
        OWNS_KEY && J.next_nonce + 1 < NONCE_COUNT && MAY_SIGN_CALL ->
        sign(RESERVE);
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* signing.store */
        OWNS_KEY && J.next_nonce < NONCE_COUNT && MAY_SIGN_CALL ->
        journal.settlement = SIGNED;
        sign(CALL);
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* the resolver, and recovery.record */
        OWNS_KEY && J.read_count < READABLE_COUNT ->
        read_next_nonce();
        wrote_since_copy[self] = has_copy
    }
    od
}

proctype Instance(byte self) {
end:
    do
    :: d_step { /* holds.mark_opened */
        is_down[self] ->
        is_down[self] = false;
#ifndef WITHOUT_MARK_AT_START
        for (k : 0 .. KEYS - 1) {
            journal.keys[k].is_unread = true
        }
#endif
        wrote_since_copy[self] = has_copy
    }
    :: d_step { /* a crash */
        !is_down[self] && stop_count < STOPS ->
        stop_count++;
        give_up_leases(self);
        is_down[self] = true
    }
    :: d_step { /* KeyLeases.resign */
        !is_down[self] && stop_count < STOPS ->
        stop_count++;
        for (k : 0 .. KEYS - 1) {
            n = (journal.keys[k].owner == self) << journal.keys[k].epoch;
            journal.keys[k].closed_epochs = journal.keys[k].closed_epochs | n
        }
        give_up_leases(self);
        is_down[self] = true;
        wrote_since_copy[self] = has_copy
    }
    od
}

proctype Store() {
end:
    do
    :: d_step { /* a back-up, or the last commit that a replica receives */
        !has_copy && rollback_count < ROLLBACKS ->
        has_copy = true;
        copy_journal(backup, journal)
    }
    :: d_step { /* a rollback */
        rollback_count < ROLLBACKS ->
        rollback_count++;
        copy_journal(scratch, journal);
        copy_journal(journal, backup);
        for (tx : 0 .. INSTANCES - 1) {
#ifndef WITHOUT_COMMIT_CHECK
            /* Watermark.advance: an instance that finds a commit of its own missing starts again. */
            is_down[tx] = is_down[tx] || wrote_since_copy[tx] || !has_copy;
#endif
            if
            :: is_down[tx] -> give_up_leases(tx)
            :: else
            fi;
            wrote_since_copy[tx] = false
        }
        /* keys.require_new_no_ops: it commits with the first write of an instance that keeps running. */
        for (k : 0 .. KEYS - 1) {
            if
            :: !is_down[0] || !is_down[1] ->
#ifndef WITHOUT_MARK_AT_FAILOVER
                journal.keys[k].is_unread = true;
#endif
#ifndef WITHOUT_NO_OP_AT_FAILOVER
                journal.keys[k].min_fence_limit = journal.keys[k].next_nonce + 1;
#endif
                skip
            :: else
            fi
        }
        if
        :: rollback_count < ROLLBACKS -> copy_journal(backup, scratch); has_copy = true
        :: else -> copy_journal(backup, new_journal); has_copy = false
        fi
    }
    od
}

#define MINE(tx) :: HAS(C.pooled[C.confirmed_count], tx) -> TIP = tx
#define MINE_EPOCH(epoch) MINE(TX(epoch, FENCE)) MINE(TX(epoch, RESERVE)) MINE(TX(epoch, CALL))

#define HAS_FREE_NONCE (C.confirmed_count < NONCES)
#define TIP C.mined[C.confirmed_count]

inline confirm_tip() {
    run_count = run_count + (KIND_OF(TIP) == CALL);
    assert(run_count <= 1);
    C.pooled[C.confirmed_count] = 0;
    C.confirmed_count++
}

/* The chain mines only while the journal has read all that is confirmed. That loses no behaviour: a block that
 * nobody has read yet acts like a transaction that will mine later. */
proctype Miner(byte key) {
end:
    do
    :: atomic {
        J.read_count >= C.confirmed_count && HAS_FREE_NONCE && C.pooled[C.confirmed_count] && !TIP ->
        if
        MINE_EPOCH(0) MINE_EPOCH(1) MINE_EPOCH(2) MINE_EPOCH(3)
        fi;
#if DEPTH == 0
        d_step { confirm_tip() }
#endif
    }
    :: d_step { HAS_FREE_NONCE && TIP -> confirm_tip() }
    :: d_step { HAS_FREE_NONCE && TIP -> TIP = 0 } /* a reorg */
    od
}

init {
    atomic {
        for (n : 0 .. KEYS - 1) {
            run Miner(n); run KeyWorker(0, n); run KeyWorker(1, n)
        }
        run Instance(0); run Instance(1); run Store()
    }
}
