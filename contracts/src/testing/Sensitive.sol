// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

/// @notice Functions whose effect depends on their gas, their fees, their calldata or their sender.
/// None has a replay guard: `runs` counts how often each id took effect.
contract Sensitive {
    event Ran(uint256 indexed id);
    event Skipped(uint256 indexed id);

    error Revoked(address sender);
    error Closed(uint256 gasPrice);

    mapping(uint256 id => uint256) public runs;
    mapping(bytes32 calldataHash => uint256) public votes;
    mapping(address sender => uint256) public credits;
    mapping(address sender => bool) public revoked;
    uint256 public burnGas;
    bool public closed;

    function requireGas(uint256 id) external {
        require(gasleft() >= 300_000);
        _run(id);
    }

    function skipWithoutGas(uint256 id) external {
        if (gasleft() < 300_000) emit Skipped(id);
        else _run(id);
    }

    function burn(uint256 id) external {
        uint256 stop = gasleft() > burnGas ? gasleft() - burnGas : 0;
        while (gasleft() > stop) {}
        _run(id);
    }

    function divideByFees(uint256 id, uint256 budget) external returns (uint256) {
        _run(id);
        return budget / block.basefee + budget / tx.gasprice;
    }

    function vote(uint256 id) external {
        require(msg.data.length == 36);
        ++votes[keccak256(msg.data)];
        _run(id);
    }

    /// @notice Credits the address in the last 20 bytes of the calldata, as an ERC-2771 recipient does.
    function credit(uint256 id, address) external {
        ++credits[address(bytes20(msg.data[msg.data.length - 20:]))];
        _run(id);
    }

    function ignoreBytes(uint256 id, bytes calldata) external {
        _run(id);
    }

    function requireRole(uint256 id) external {
        require(!revoked[msg.sender], Revoked(msg.sender));
        require(!closed, Closed(tx.gasprice));
        _run(id);
    }

    function setBurnGas(uint256 gas) external {
        burnGas = gas;
    }

    function setRevoked(address sender, bool isRevoked) external {
        revoked[sender] = isRevoked;
    }

    function setClosed(bool isClosed) external {
        closed = isClosed;
    }

    function _run(uint256 id) private {
        ++runs[id];
        emit Ran(id);
    }
}
