// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice Counts calls under an id. Anyone may call it, and it has no replay guard, so a duplicate shows.
contract Counter {
    event Incremented(uint256 indexed id, uint256 count);

    error Paused(uint256 id);

    mapping(uint256 id => uint256) public counts;
    uint256 public total;
    bool public paused;

    function increment(uint256 id) external {
        add(id, 1);
    }

    function add(uint256 id) external {
        add(id, 1);
    }

    function add(uint256 id, uint8 amount) public {
        require(!paused, Paused(id));
        total += amount;
        emit Incremented(id, counts[id] += amount);
    }

    function setPaused(bool paused_) external {
        paused = paused_;
    }
}
