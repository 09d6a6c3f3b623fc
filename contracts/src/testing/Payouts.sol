// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";

/// @notice Pays out its own tokens. It has no replay guard, and passes on a token's `false`.
contract Payouts {
    event Paid(address indexed to, uint256 amount, string memo);

    error NotPayer(address caller);

    IERC20 public immutable token;

    mapping(address => bool) public payers;

    constructor(IERC20 token_, address[] memory payers_) {
        token = token_;
        for (uint256 i; i < payers_.length; ++i) {
            payers[payers_[i]] = true;
        }
    }

    function pay(address to, uint256 amount, string calldata memo) external returns (bool paid) {
        require(payers[msg.sender], NotPayer(msg.sender));
        paid = token.transfer(to, amount);
        if (paid) emit Paid(to, amount, memo);
    }
}
