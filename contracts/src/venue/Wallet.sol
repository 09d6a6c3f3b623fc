// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {IERC1271} from "@openzeppelin/contracts/interfaces/IERC1271.sol";
import {SignatureChecker} from "@openzeppelin/contracts/utils/cryptography/SignatureChecker.sol";

/// @notice The least ERC-1271 wallet, for tests: it stands behind whatever one key signs.
contract Wallet is IERC1271 {
    address public immutable signer;

    constructor(address signer_) {
        signer = signer_;
    }

    function isValidSignature(bytes32 digest, bytes calldata signature) external view returns (bytes4) {
        bool valid = SignatureChecker.isValidSignatureNow(signer, digest, signature);
        return valid ? IERC1271.isValidSignature.selector : bytes4(0);
    }
}
