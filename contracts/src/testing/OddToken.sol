// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice A token that returns `false` when a balance is too low, emits ERC-223's overload of `Transfer`,
/// and has no `balanceOf`.
contract OddToken {
    event Transfer(address indexed from, address indexed to, uint256 value);
    event Transfer(address indexed from, address indexed to, uint256 value, bytes data);

    mapping(address => uint256) public holdings;

    function setHolding(address holder, uint256 amount) external {
        holdings[holder] = amount;
    }

    function transfer(address to, uint256 value) external returns (bool) {
        if (holdings[msg.sender] < value) return false;
        holdings[msg.sender] -= value;
        holdings[to] += value;
        emit Transfer(msg.sender, to, value, "");
        return true;
    }
}
