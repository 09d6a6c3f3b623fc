// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Ownable, Ownable2Step} from "@openzeppelin/contracts/access/Ownable2Step.sol";

interface IArbSys {
    function arbBlockNumber() external view returns (uint256);
}

/// @notice Makes many calls in one transaction. Each is isolated from the others, and succeeds at most once.
/// It keeps no funds between transactions.
/// @dev Whoever trusts this contract as a caller also trusts its senders, and the owner who appoints them.
/// The contracts that it calls are not trusted: one can only fail its own item and spend that item's gas.
contract Batcher is Ownable2Step {
    struct Item {
        bytes32 key; // Names the settlement.
        uint256 gas; // The gas limit of its call.
        bytes call;
        address to;
        uint256 value;
    }

    struct Function {
        address to;
        bytes4 selector;
    }

    /// @dev `Starved` is the zero value, so an item that a simulation never reaches reports it.
    enum Status {
        Starved,
        Settled,
        Reverted,
        AlreadySettled,
        KeyTaken
    }

    struct Result {
        Status status;
        uint256 gasUsed;
        uint256 blockNumber;
        bytes data;
    }

    event Settled(bytes32 indexed key);
    event Reverted(bytes32 indexed key, bytes data);
    event Starved(bytes32 indexed key);
    event AlreadySettled(bytes32 indexed key, uint256 blockNumber);
    event KeyTaken(bytes32 indexed key, uint256 blockNumber);
    event SenderSet(address indexed sender, bool allowed);
    event FunctionSet(address indexed to, bytes4 indexed selector, bool allowed);

    // These revert the whole transaction.
    error B_OnlySender();
    error B_Reentry();
    error B_InsufficientGas();
    error B_RefundFailed();
    error B_NoBatchRunning();
    error B_CannotCallItself();
    error B_CannotRenounce();

    // These fail one item, and appear as the data of its `Reverted` event.
    error B_NoSelector();
    error B_NotAllowed();
    error B_NoCode();
    error B_InsufficientValue();

    uint256 public constant version = 2;

    uint256 private constant MAX_DATA_BYTES = 512;
    /// @dev Covers a CALL to an EIP-7702 account, and the few instructions between the gas check and it.
    uint256 private constant CALL_GAS = 3_000;
    uint256 private constant VALUE_GAS = 9_000;
    uint256 private constant IDLE = 1;
    uint256 private constant RUNNING = 2;
    IArbSys private constant ARB_SYS = IArbSys(address(100));

    /// @dev On Arbitrum `block.number` is Ethereum's, which no receipt or log query there would match.
    bool private immutable onArbitrum;

    mapping(address sender => bool) public senders;
    mapping(address to => mapping(bytes4 selector => bool)) public allowed;
    /// @dev One slot for each success: the first 24 bytes of the call's hash, then 8 bytes of block number.
    mapping(bytes32 key => uint256) private successes;
    uint256 private state = IDLE;

    constructor(address owner_, address[] memory senders_, Function[] memory functions) Ownable(owner_) {
        (bool ok, bytes memory number) = address(ARB_SYS).staticcall(abi.encodeCall(IArbSys.arbBlockNumber, ()));
        onArbitrum = ok && number.length == 32;
        for (uint256 i; i < senders_.length; ++i) {
            _setSender(senders_[i], true);
        }
        for (uint256 i; i < functions.length; ++i) {
            _setAllowed(functions[i].to, functions[i].selector, true);
        }
    }

    /// @notice A called contract may return change to its caller. The sender gets it at the end of the batch.
    receive() external payable {
        require(state == RUNNING, B_NoBatchRunning());
    }

    /// @notice Emits exactly one result for each item, after that item's own logs. It reverts as a whole if it
    /// cannot give an item all of its gas, so no choice of the transaction's gas limit can starve one.
    function settle(Item[] calldata items) external payable {
        (uint256 blockNumber, uint256 stray) = _begin();
        for (uint256 i; i < items.length; ++i) {
            Item calldata item = items[i];
            _run(item, item.gas, blockNumber, stray);
        }
        _end(stray);
    }

    /// @notice `settle` for `eth_call`. Each item gets the gas that is left, capped at its own `gas` unless
    /// that is zero. Items for which too little is left report `Starved`.
    function simulate(Item[] calldata items) external payable returns (Result[] memory results) {
        (uint256 blockNumber, uint256 stray) = _begin();
        results = new Result[](items.length);
        for (uint256 i; i < items.length; ++i) {
            Item calldata item = items[i];
            uint256 reserve = _reserve(items.length, item.call.length);
            uint256 left = gasleft();
            if (left <= reserve) break;
            uint256 gasLimit = (left - reserve) * 63 / 64;
            if (item.gas != 0 && item.gas < gasLimit) gasLimit = item.gas;
            Result memory result = results[i];
            (result.status, result.gasUsed, result.blockNumber, result.data) =
                _run(item, gasLimit, blockNumber, stray);
            if (result.status == Status.Settled) result.data = _returnData();
        }
        _end(stray);
    }

    /// @notice The block in which this key settled, or zero.
    function settledAt(bytes32 key) external view returns (uint256) {
        return uint64(successes[key]);
    }

    /// @notice The start of `keccak256(abi.encode(to, value) ++ call)` for the call with which this key settled.
    function settledCall(bytes32 key) external view returns (bytes24) {
        return bytes24(bytes32(successes[key]));
    }

    function setSender(address sender, bool isAllowed) external onlyOwner {
        _setSender(sender, isAllowed);
    }

    function setAllowed(address to, bytes4 selector, bool isAllowed) external onlyOwner {
        _setAllowed(to, selector, isAllowed);
    }

    /// @notice With no owner, a stolen sender key could never be removed.
    function renounceOwnership() public pure override {
        revert B_CannotRenounce();
    }

    /// @dev `stray` is ether that was forced into this contract. No item spends it, and no sender receives it.
    function _begin() private returns (uint256 blockNumber, uint256 stray) {
        require(senders[msg.sender], B_OnlySender());
        require(state == IDLE, B_Reentry());
        state = RUNNING;
        blockNumber = uint64(onArbitrum ? ARB_SYS.arbBlockNumber() : block.number);
        stray = address(this).balance - msg.value;
    }

    function _end(uint256 stray) private {
        uint256 unspent = address(this).balance - stray;
        if (unspent != 0) {
            (bool ok,) = msg.sender.call{value: unspent}("");
            require(ok, B_RefundFailed());
        }
        state = IDLE;
    }

    function _run(Item calldata item, uint256 gasLimit, uint256 blockNumber, uint256 stray)
        private
        returns (Status status, uint256 gasUsed, uint256 earlierBlock, bytes memory data)
    {
        (bytes32 key, address to, uint256 value, bytes calldata input) = (item.key, item.to, item.value, item.call);
        uint256 callHash = _copyAndHash(to, value, input);
        uint256 earlier = successes[key];
        if (earlier != 0) {
            earlierBlock = uint64(earlier);
            if (earlier >> 64 == callHash) {
                emit AlreadySettled(key, earlierBlock);
                return (Status.AlreadySettled, 0, earlierBlock, data);
            }
            emit KeyTaken(key, earlierBlock);
            return (Status.KeyTaken, 0, earlierBlock, data);
        }
        bytes4 refusal = _refusal(to, value, input, stray);
        if (refusal != 0) {
            data = abi.encodePacked(refusal);
        } else {
            bool ok;
            (ok, gasUsed) = _callWithCopy(to, value, input.length, gasLimit);
            if (ok) {
                successes[key] = callHash << 64 | blockNumber;
                emit Settled(key);
                return (Status.Settled, gasUsed, 0, data);
            }
            // Each frame keeps back 1/64 of its gas, and may turn an inner out-of-gas into an error of its own.
            // A quarter is more than 18 frames keep back.
            if (gasUsed >= gasLimit - gasLimit / 4) {
                emit Starved(key);
                return (Status.Starved, gasUsed, 0, data);
            }
            data = _returnData();
        }
        emit Reverted(key, data);
        status = Status.Reverted;
    }

    /// @dev The error for which this call is not made, or zero.
    function _refusal(address to, uint256 value, bytes calldata input, uint256 stray) private view returns (bytes4) {
        if (input.length < 4) return B_NoSelector.selector;
        if (!allowed[to][bytes4(input)]) return B_NotAllowed.selector;
        // A call to an address without code succeeds, and would be reported as settled.
        if (to.code.length == 0) return B_NoCode.selector;
        if (value != 0 && value > address(this).balance - stray) return B_InsufficientValue.selector;
        return 0;
    }

    /// @dev Leaves the calldata in free memory for `_callWithCopy`, so nothing may allocate between the two.
    /// Memory costs quadratically, and this way every item uses the same space.
    function _copyAndHash(address to, uint256 value, bytes calldata input) private pure returns (uint256 callHash) {
        assembly ("memory-safe") {
            let free := mload(0x40)
            mstore(free, to)
            mstore(add(free, 0x20), value)
            calldatacopy(add(free, 0x40), input.offset, input.length)
            callHash := shr(64, keccak256(free, add(input.length, 0x40)))
        }
    }

    function _callWithCopy(address to, uint256 value, uint256 size, uint256 gasLimit)
        private
        returns (bool ok, uint256 gasUsed)
    {
        uint256 needed = gasLimit + gasLimit / 63 + (value == 0 ? CALL_GAS : CALL_GAS + VALUE_GAS);
        uint256 before = gasleft();
        require(before >= needed, B_InsufficientGas());
        assembly ("memory-safe") {
            ok := call(gasLimit, to, value, add(mload(0x40), 0x40), size, 0, 0)
            gasUsed := sub(before, gas())
        }
    }

    /// @dev Solidity's own `call` would copy all that was returned, at the other items' expense.
    function _returnData() private pure returns (bytes memory data) {
        uint256 size;
        assembly ("memory-safe") {
            size := returndatasize()
        }
        data = new bytes(size < MAX_DATA_BYTES ? size : MAX_DATA_BYTES);
        assembly ("memory-safe") {
            returndatacopy(add(data, 0x20), 0, mload(data))
        }
    }

    /// @dev Gas to run one item apart from its call, to refund the sender, and then to encode all results,
    /// which takes about as much memory again as is in use.
    function _reserve(uint256 items, uint256 callBytes) private pure returns (uint256) {
        uint256 used;
        assembly ("memory-safe") {
            used := mload(0x40)
        }
        uint256 words = (used + callBytes + MAX_DATA_BYTES) / 32;
        return 75_000 + 500 * items + 16 * words + words * words / 100;
    }

    function _setSender(address sender, bool isAllowed) private {
        senders[sender] = isAllowed;
        emit SenderSet(sender, isAllowed);
    }

    function _setAllowed(address to, bytes4 selector, bool isAllowed) private {
        // It could otherwise accept its own ownership, which is renouncing it.
        require(to != address(this), B_CannotCallItself());
        allowed[to][selector] = isAllowed;
        emit FunctionSet(to, selector, isAllowed);
    }
}
