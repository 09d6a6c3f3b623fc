// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";
import {SignedMath} from "@openzeppelin/contracts/utils/math/SignedMath.sol";

/// @notice The reference venue's balances and positions, which all of its modules share.
/// @dev A spot trade delivers the asset, and no balance can go below zero. A margined trade delivers nothing:
/// it changes two positions, and the accounts need only margin. As on a real venue, no error names an account.
abstract contract Ledger is Ownable(msg.sender) {
    using SafeCast for uint256;

    struct Market {
        uint256 increment; // Zero in a spot market.
        uint256 markPrice;
        uint256 marginRate; // The share of a position's value that it needs as margin, with 18 decimals.
        uint256 openInterestCap;
    }

    struct PriceBand {
        uint256 low;
        uint256 high; // Zero if the market has no band.
    }

    /// @dev The subaccounts of one side of a trade.
    struct Party {
        uint256 payer;
        uint256 recipient;
    }

    error M_OnlyAllowedModule();
    error TM_InsufficientBalance();
    error AC_CannotTransferAssetToOneself(address caller, uint256 accountId);
    error BLF_DataTooOld();
    error BM_AssetCapExceeded();
    error DFXF_InvalidTradeIncrement();
    error FA_FillOutsideIndexBand();
    error SRM_PortfolioBelowMargin();

    /// @notice Prices and fees are in this asset, with sub id 0.
    address public constant QUOTE = address(0);
    uint256 public constant FEE_SUBACCOUNT = 1;

    mapping(address module => bool) public allowedModules;
    mapping(uint256 subaccountId => mapping(address asset => mapping(uint256 subId => uint256))) public balanceOf;

    mapping(address asset => Market) public markets;
    mapping(address asset => uint256) public openInterest;
    mapping(uint256 subaccountId => mapping(address asset => mapping(uint256 subId => int256))) public positionOf;
    mapping(uint256 subaccountId => uint256) public marginOf;
    /// @notice The quote that an account has borrowed.
    mapping(uint256 subaccountId => uint256) public debtOf;
    /// @notice Besides quote, a balance of this asset counts as margin, at `collateralPrice`.
    address public collateral;
    uint256 public collateralPrice;

    mapping(address asset => PriceBand) public priceBands;
    address[] private staleAssets;
    /// @dev The non-zero sub ids that have traded, so that the holdings of a stale asset can be enumerated.
    uint256[] private tradedSubIds;
    mapping(uint256 subId => bool) private isSubIdTraded;

    modifier onlyModule() {
        require(allowedModules[msg.sender], M_OnlyAllowedModule());
        _;
    }

    function setAllowedModule(address module, bool allowed) external onlyOwner {
        allowedModules[module] = allowed;
    }

    function setBalance(uint256 subaccountId, address asset, uint256 subId, uint256 amount) external onlyOwner {
        balanceOf[subaccountId][asset][subId] = amount;
    }

    /// @dev The margin of open positions is not recalculated, so leave their price and rate unchanged.
    function setMarket(address asset, Market calldata market) external onlyOwner {
        markets[asset] = market;
    }

    function setCollateral(address asset, uint256 price) external onlyOwner {
        (collateral, collateralPrice) = (asset, price);
    }

    /// @notice A fill outside [low, high] reverts, unless its price is exactly 0. A `high` of 0 removes the band.
    function setPriceBand(address asset, uint256 low, uint256 high) external onlyOwner {
        priceBands[asset] = PriceBand(low, high);
    }

    /// @notice While the feed is stale, the risk check of any account that holds `asset` reverts, in every market.
    function setFeedStale(address asset, bool isStale) external onlyOwner {
        for (uint256 i; i < staleAssets.length; ++i) {
            if (staleAssets[i] != asset) continue;
            staleAssets[i] = staleAssets[staleAssets.length - 1];
            staleAssets.pop();
        }
        if (isStale) staleAssets.push(asset);
    }

    /// @return quote What the buyer paid. In a margined market, only the difference from the mark price.
    /// @return buyerAddsRisk Whether the buyer paid, delivered or enlarged a position.
    /// @return sellerAddsRisk The same for the seller.
    function trade(address asset, uint256 subId, Party calldata buyer, Party calldata seller, int256 price, uint256 amount)
        external
        onlyModule
        returns (int256 quote, bool buyerAddsRisk, bool sellerAddsRisk)
    {
        _checkPriceBand(asset, price);
        if (subId != 0 && !isSubIdTraded[subId]) {
            isSubIdTraded[subId] = true;
            tradedSubIds.push(subId);
        }
        Market storage market = markets[asset];
        bool margined = market.increment != 0;
        if (margined) {
            require(amount % market.increment == 0, DFXF_InvalidTradeIncrement());
            require(seller.payer != buyer.recipient, AC_CannotTransferAssetToOneself(msg.sender, seller.payer));
            uint256 maxOpenInterest = Math.max(openInterest[asset], market.openInterestCap);
            sellerAddsRisk = _changePosition(seller.payer, asset, subId, -amount.toInt256()) < 0;
            buyerAddsRisk = _changePosition(buyer.recipient, asset, subId, amount.toInt256()) > 0;
            require(openInterest[asset] <= maxOpenInterest, BM_AssetCapExceeded());
            price -= market.markPrice.toInt256();
        } else {
            _debit(seller.payer, asset, subId, amount);
            balanceOf[buyer.recipient][asset][subId] += amount;
            sellerAddsRisk = true;
        }
        quote = price * amount.toInt256() / 1e18;
        if (quote >= 0) _pay(buyer.payer, seller.recipient, uint256(quote), margined);
        else _pay(seller.payer, buyer.recipient, uint256(-quote), margined);
        return (quote, buyerAddsRisk || quote > 0, sellerAddsRisk || quote < 0);
    }

    /// @notice Takes a fee for a trade in `asset`, and then runs the risk check of both of the party's subaccounts.
    /// @param addsRisk As returned by `trade`. A party that adds no risk and pays no fee is not checked.
    function charge(address asset, Party calldata party, uint256 fee, bool addsRisk) external onlyModule {
        if (!addsRisk && fee == 0) return;
        bool margined = markets[asset].increment != 0;
        _pay(party.payer, FEE_SUBACCOUNT, fee, margined);
        _checkRisk(party.payer, margined);
        _checkRisk(party.recipient, margined);
    }

    function withdraw(uint256 account, address asset, uint256 amount) external onlyModule {
        _debit(account, asset, 0, amount);
        _checkRisk(account, true);
    }

    function _checkRisk(uint256 account, bool needsMargin) private view {
        for (uint256 i; i < staleAssets.length; ++i) {
            _checkNotHeld(account, staleAssets[i], 0);
            for (uint256 j; j < tradedSubIds.length; ++j) {
                _checkNotHeld(account, staleAssets[i], tradedSubIds[j]);
            }
        }
        if (needsMargin) _checkMargin(account);
    }

    function _checkPriceBand(address asset, int256 price) private view {
        PriceBand storage band = priceBands[asset];
        if (band.high == 0 || price == 0) return;
        require(price > 0 && uint256(price) >= band.low && uint256(price) <= band.high, FA_FillOutsideIndexBand());
    }

    function _checkNotHeld(uint256 account, address asset, uint256 subId) private view {
        require(balanceOf[account][asset][subId] == 0 && positionOf[account][asset][subId] == 0, BLF_DataTooOld());
    }

    function _changePosition(uint256 account, address asset, uint256 subId, int256 change)
        private
        returns (int256 current)
    {
        int256 before = positionOf[account][asset][subId];
        current = before + change;
        positionOf[account][asset][subId] = current;
        marginOf[account] = marginOf[account] + _margin(asset, current) - _margin(asset, before);
        openInterest[asset] =
            openInterest[asset] + uint256(SignedMath.max(current, 0)) - uint256(SignedMath.max(before, 0));
    }

    function _margin(address asset, int256 position) private view returns (uint256) {
        Market storage market = markets[asset];
        return SignedMath.abs(position) * market.markPrice / 1e18 * market.marginRate / 1e18;
    }

    function _checkMargin(uint256 account) private view {
        uint256 worth = balanceOf[account][QUOTE][0] + balanceOf[account][collateral][0] * collateralPrice / 1e18;
        require(worth >= marginOf[account] + debtOf[account], SRM_PortfolioBelowMargin());
    }

    function _pay(uint256 from, uint256 to, uint256 amount, bool mayBorrow) private {
        if (amount == 0) return;
        uint256 held = balanceOf[from][QUOTE][0];
        uint256 borrowed = mayBorrow && amount > held ? amount - held : 0;
        if (borrowed != 0) debtOf[from] += borrowed;
        _debit(from, QUOTE, 0, amount - borrowed);
        balanceOf[to][QUOTE][0] += amount;
    }

    function _debit(uint256 account, address asset, uint256 subId, uint256 amount) private {
        uint256 held = balanceOf[account][asset][subId];
        require(held >= amount, TM_InsufficientBalance());
        balanceOf[account][asset][subId] = held - amount;
    }
}
