// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice One balance for which calls compete. The executor has no way to read it.
contract Pool {
    event Spent(uint256 indexed id, uint256 amount);
    event Audited(uint256 indexed id);

    error InsufficientFunds(uint256 balance, uint256 amount);
    error NotApproved(address sender);

    uint256 public balance;
    mapping(uint256 id => uint256) public runs;
    mapping(address sender => mapping(uint256 id => bool)) public approvals;
    mapping(uint256 id => bool) public blocked;

    function deposit(uint256 id, uint256 amount) external payable {
        balance += amount;
        ++runs[id];
    }

    function spend(uint256 id, uint256 amount) public {
        require(!blocked[id]);
        require(amount <= balance, InsufficientFunds(balance, amount));
        balance -= amount;
        ++runs[id];
        emit Spent(id, amount);
    }

    function trySpend(uint256 id, uint256 amount) external returns (bool) {
        if (amount > balance) return false;
        spend(id, amount);
        return true;
    }

    /// @notice Spends, and returns `false` all the same, as some tokens do.
    function spendAndReturnFalse(uint256 id, uint256 amount) external returns (bool) {
        spend(id, amount);
        return false;
    }

    function approve(uint256 id) external {
        approvals[msg.sender][id] = true;
        ++runs[id];
    }

    function useApprovals(uint256 id, uint256[] calldata approvalIds) external {
        for (uint256 i; i < approvalIds.length; ++i) {
            require(approvals[msg.sender][approvalIds[i]], NotApproved(msg.sender));
        }
        ++runs[id];
    }

    function setBalance(uint256 balance_) external {
        balance = balance_;
    }

    function setBlocked(uint256 id) external {
        blocked[id] = true;
    }
}
