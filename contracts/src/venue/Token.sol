// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";

/// @notice An ERC-20 token. As some older tokens do, it can return `false` from `transfer` and not revert.
contract Token is ERC20("Test token", "TEST"), Ownable(msg.sender) {
    bool public returnsFalse;

    function mint(address[] calldata holders, uint256 amount) external onlyOwner {
        for (uint256 i; i < holders.length; ++i) {
            _mint(holders[i], amount);
        }
    }

    function setReturnsFalse(bool returnsFalse_) external onlyOwner {
        returnsFalse = returnsFalse_;
    }

    function transfer(address to, uint256 value) public override returns (bool) {
        return !returnsFalse && super.transfer(to, value);
    }
}
