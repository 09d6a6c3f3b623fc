// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";
import {Action, IModule} from "./Action.sol";
import {Ledger} from "./Ledger.sol";
import {Matching} from "./Matching.sol";

/// @notice The reference venue's trades: one taker against one or more makers, within the limits each signed.
/// @dev It only adds up what each order has filled, so the same partial fill sent twice settles twice.
contract TradeModule is IModule, Ownable(msg.sender) {
    using SafeCast for int256;

    struct TradeData {
        address asset;
        uint256 subId;
        int256 limitPrice;
        int256 desiredAmount;
        uint256 worstFee;
        uint256 recipientId;
        bool isBid;
    }

    struct FillDetail {
        uint256 filledAccount;
        uint256 amountFilled;
        int256 price;
        uint256 fee;
    }

    struct OrderData {
        uint256 takerAccount;
        uint256 takerFee;
        FillDetail[] fills;
        bytes managerData;
    }

    struct Order {
        uint256 account;
        TradeData terms;
        bool addsRisk; // Whether a fill of this match made it pay, deliver or enlarge a position.
    }

    event OrderMatched(address base, uint256 taker, uint256 maker, bool takerIsBid, int256 amtQuote, uint256 amtBase);
    event FeeCharged(uint256 acc, uint256 recipient, uint256 takerFee);

    error BM_OnlyMatching();
    error TM_AssetMismatch();
    error TM_AssetSubIdMismatch();
    error TM_FeeTooHigh();
    error TM_FillLimitCrossed();
    error TM_InvalidActionsLength();
    error TM_InvalidNonce();
    error TM_InvalidRecipientId();
    error TM_IsBidMismatch();
    error TM_PriceTooHigh();
    error TM_PriceTooLow();
    error TM_SignedAccountMismatch();

    uint256 private constant FEE_SUBACCOUNT = 1;
    uint256 private constant BLAKE2F = 9;

    Matching public immutable matching;

    mapping(address owner => mapping(uint256 nonce => uint256)) public filled;
    mapping(address owner => mapping(uint256 nonce => bytes32 dataHash)) public seenNonces;
    /// @notice Gas that each fill wastes, standing in for a real venue's risk checks.
    uint256 public burnPerFill;

    constructor(Matching matching_) {
        matching = matching_;
    }

    function setBurnPerFill(uint256 gas) external onlyOwner {
        burnPerFill = gas;
    }

    function execute(Action[] calldata actions, bytes calldata actionData) external {
        require(msg.sender == address(matching), BM_OnlyMatching());
        OrderData memory data = abi.decode(actionData, (OrderData));
        require(data.fills.length != 0 && actions.length == data.fills.length + 1, TM_InvalidActionsLength());

        Order memory taker = _open(actions[0], data.takerAccount);
        uint256 total;
        for (uint256 i; i < data.fills.length; ++i) {
            FillDetail memory fill = data.fills[i];
            Order memory maker = _open(actions[i + 1], fill.filledAccount);
            _count(actions[i + 1], maker, fill.amountFilled, fill.fee);
            total += fill.amountFilled;
        }
        _count(actions[0], taker, total, data.takerFee);

        // Limits come before balances, so that an overfill is always reported as one.
        for (uint256 i; i < data.fills.length; ++i) {
            FillDetail memory fill = data.fills[i];
            Order memory maker = Order(fill.filledAccount, abi.decode(actions[i + 1].data, (TradeData)), false);
            _trade(taker, maker, fill);
            _charge(maker, fill.fee);
        }
        _charge(taker, data.takerFee);
        _burn(burnPerFill * data.fills.length);
    }

    /// @dev Binds the action's nonce to the first terms seen with it.
    function _open(Action calldata action, uint256 account) private returns (Order memory order) {
        require(action.subaccountId == account, TM_SignedAccountMismatch());
        order = Order(account, abi.decode(action.data, (TradeData)), false);
        uint256 recipient = order.terms.recipientId;
        require(
            recipient == account || matching.subAccountToOwner(recipient) == action.owner, TM_InvalidRecipientId()
        );
        bytes32 seen = seenNonces[action.owner][action.nonce];
        if (seen == 0) seenNonces[action.owner][action.nonce] = keccak256(action.data);
        else require(seen == keccak256(action.data), TM_InvalidNonce());
    }

    function _count(Action calldata action, Order memory order, uint256 amount, uint256 fee) private {
        require(fee * 1e18 / amount <= order.terms.worstFee, TM_FeeTooHigh());
        uint256 total = filled[action.owner][action.nonce] + amount;
        require(total <= order.terms.desiredAmount.toUint256(), TM_FillLimitCrossed());
        filled[action.owner][action.nonce] = total;
    }

    function _trade(Order memory taker, Order memory maker, FillDetail memory fill) private {
        TradeData memory terms = taker.terms;
        require(maker.terms.asset == terms.asset, TM_AssetMismatch());
        require(maker.terms.subId == terms.subId, TM_AssetSubIdMismatch());
        require(maker.terms.isBid != terms.isBid, TM_IsBidMismatch());
        (Order memory buyer, Order memory seller) = terms.isBid ? (taker, maker) : (maker, taker);
        require(fill.price <= buyer.terms.limitPrice, TM_PriceTooHigh());
        require(fill.price >= seller.terms.limitPrice, TM_PriceTooLow());

        (int256 quote, bool buyerAddsRisk, bool sellerAddsRisk) =
            matching.trade(terms.asset, terms.subId, _party(buyer), _party(seller), fill.price, fill.amountFilled);
        buyer.addsRisk = buyer.addsRisk || buyerAddsRisk;
        seller.addsRisk = seller.addsRisk || sellerAddsRisk;
        emit OrderMatched(terms.asset, taker.account, maker.account, terms.isBid, quote, fill.amountFilled);
    }

    function _charge(Order memory order, uint256 fee) private {
        matching.charge(order.terms.asset, _party(order), fee, order.addsRisk);
        emit FeeCharged(order.account, FEE_SUBACCOUNT, fee);
    }

    function _party(Order memory order) private pure returns (Ledger.Party memory) {
        return Ledger.Party(order.account, order.terms.recipientId);
    }

    /// @dev A precompile that rejects its input consumes all forwarded gas, at no cost in time.
    function _burn(uint256 amount) private view {
        if (amount == 0) return;
        bool affordable = gasleft() > amount + amount / 63 + 1_000;
        assembly ("memory-safe") {
            if iszero(affordable) { invalid() }
            pop(staticcall(amount, BLAKE2F, 0, 0, 0, 0))
        }
    }
}
