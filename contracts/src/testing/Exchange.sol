// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";

/// @notice An exchange that shares nothing with Derive's interface. Only its operators settle, and it adds up
/// what each order has filled, so the same partial fill sent twice settles twice.
contract Exchange {
    struct Asset {
        address token;
        uint256 id;
    }

    struct Order {
        address maker;
        Asset asset;
        bool isBuy;
        int128 price;
        uint128 size;
        bytes32 salt;
    }

    struct SignedOrder {
        Order order;
        bytes signature;
    }

    event Filled(bytes32 indexed orderHash, address indexed maker, Asset asset, uint128 amount);
    event Deposited(bytes32 indexed account, uint256 value);

    error NotOperator(address caller);
    error BadSignature(bytes32 orderHash);
    error Overfilled(bytes32 orderHash, uint128 size);
    error LengthMismatch();

    mapping(address => bool) public operators;
    mapping(bytes32 orderHash => uint256) public filled;
    mapping(bytes32 account => uint256) public deposits;

    modifier onlyOperator() {
        require(operators[msg.sender], NotOperator(msg.sender));
        _;
    }

    constructor(address[] memory operators_) {
        for (uint256 i; i < operators_.length; ++i) {
            operators[operators_[i]] = true;
        }
    }

    function matchOrders(SignedOrder calldata taker, SignedOrder[] calldata makers, uint128[] calldata amounts)
        external
        onlyOperator
    {
        require(makers.length == amounts.length, LengthMismatch());
        uint128 total;
        for (uint256 i; i < makers.length; ++i) {
            _fill(makers[i], amounts[i]);
            total += amounts[i];
        }
        _fill(taker, total);
    }

    function deposit(bytes32 account) external payable onlyOperator {
        deposits[account] += msg.value;
        emit Deposited(account, msg.value);
    }

    function _fill(SignedOrder calldata signed, uint128 amount) private {
        Order calldata order = signed.order;
        bytes32 orderHash = keccak256(abi.encode(address(this), order));
        (address signer,,) = ECDSA.tryRecover(orderHash, signed.signature);
        require(signer != address(0) && signer == order.maker, BadSignature(orderHash));
        require((filled[orderHash] += amount) <= order.size, Overfilled(orderHash, order.size));
        emit Filled(orderHash, order.maker, order.asset, amount);
    }
}
