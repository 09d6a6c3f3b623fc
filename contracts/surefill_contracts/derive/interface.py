"""The errors and events of deployed Derive contracts: modules, accounts, assets, feeds and risk managers."""

from surefill_contracts.abi import declare_entry, declare_errors, parse_parameter
from surefill_contracts.compiled import load_artifact

ERRORS = declare_errors("""
    AC_CannotChangeToSameManager(address,uint256) AC_CannotTransferAssetToOneself(address,uint256)
    AC_InvalidNonce AC_InvalidPermitSignature
    AC_NotOwnerOrERC721Approved(address,uint256,address,address,address) AC_OnlyAsset AC_OnlyManager
    AC_SignatureExpired AC_TooManyTransfers
    ASE_LengthMismatch ASE_OnlyTradeExecutors
    BLF_DataExpired BLF_DataTooOld BLF_DuplicatedSigner BLF_InvalidRequiredSigners BLF_InvalidSignature
    BLF_InvalidSigner BLF_InvalidTimestamp BLF_NotEnoughSigners BLF_SignatureSignersLengthMismatch
    BM_AccountUnderLiquidation BM_AdjustmentsPaused BM_AssetCapExceeded BM_GuardianOnly BM_InvalidBidPortion
    BM_InvalidLiquidation BM_InvalidMaxAccountSize BM_MinOIFeeTooHigh BM_NonceAlreadyUsed BM_NotImplemented
    BM_OIFeeRateTooHigh BM_OnlyAccounts BM_OnlyLiquidationModule BM_OnlyMatching BM_UnauthorizedCall
    CA_DonateBalanceNotAuthorized CA_ForceWithdrawNegativeBalance CA_ForceWithdrawNotAuthorized
    CA_InterestAccrualStale(uint256,uint256) CA_InvalidSubId CA_NotAccount CA_NotLiquidationModule
    CA_OnlyAccountOwner CA_SmFeeInvalid(uint256) CA_UnknownManager CA_WithdrawBlockedByOngoingAuction
    DA_AccountIsAboveMaintenanceMargin DA_AccountIsBelowMaintenanceMargin DA_AmountIsZero
    DA_AuctionAlreadyInInsolvencyMode DA_AuctionAlreadyStarted DA_AuctionCannotTerminate DA_AuctionNotStarted
    DA_AuctionShouldBeTerminated DA_BidderInsolvent DA_CannotBidWithDifferentManager DA_InsufficientCash
    DA_InvalidBidderPortfolio DA_InvalidBufferMarginParameter DA_InvalidLastTradeId DA_InvalidParameter
    DA_InvalidPercentage DA_InvalidWithdrawBlockThreshold DA_NotOngoingAuction DA_NotWhitelistedManager
    DA_OngoingSolventAuction DA_OnlyManager DA_PriceLimitExceeded DA_ReservedCashGreaterThanMtM
    DA_ScenarioIdNotWorse DA_SenderNotOwner DA_SolventAuctionEnded
    DFA_InvalidMark DFA_InvalidSchedule DFA_InvalidSubId DFA_NotManager DFA_TradingClosed DFA_UnknownFuture
    DFXF_InvalidMark DFXF_InvalidSchedule DFXF_InvalidTradeIncrement DFXF_MarkDeviationExceeded
    DFXF_NotManager DFXF_SettlementPriceAlreadySet DFXF_StaleMark DFXF_TradingClosed DFXF_UnknownSeries
    DFXM_DeliveryReadinessNotImproved DFXM_InvalidConfig DFXM_LeverageIncreaseBlocked DFXM_OptionsNotSupported
    DFXM_PositionLimitExceeded DFXM_TooManyAssets DFXM_UnsupportedAsset
    DL_DeltasTooLong
    DM_InvalidDepositActionLength
    FA_AlreadySettled FA_FeedChangeAfterLastTrade FA_FeedProposalLapsed FA_FillOutsideIndexBand
    FA_FixingAvailable FA_FixingIncomplete FA_InvalidFeed FA_InvalidIndexParams FA_InvalidMark
    FA_InvalidSchedule FA_InvalidSubId FA_MarkDeviationExceeded FA_MarkOutsideIndexBand FA_MarkTooSoon
    FA_NoForwardFeed FA_NoPendingFeed FA_NotExpired FA_NotManager FA_OutsideFixingWindow FA_StaleMark
    FA_TimelockNotElapsed FA_TradingClosed FA_UnknownFuture FA_WindowNotOver
    IRM_InvalidParamBound IRM_NoElapsedTime(uint256)
    LM_InvalidFromAccount LM_InvalidLiquidateActionLength
    LSDF_InvalidConfidence LSDF_InvalidSpotDiffCap
    LSF_InvalidConfidence
    ME_NotFuture ME_NotSettled ME_PoolCannotBid
    MW_OnlyAccounts MW_UnknownManager
    M_AccountAlreadyExists M_AccountNotReturned M_ArrayLengthMismatch M_MismatchedModule M_OnlyAllowedModule
    M_OnlyTradeExecutor
    NotEnoughSubIdOrAssetAllowances(address,uint256,int256,uint256,uint256)
    OV_ActionExpired OV_InvalidActionOwner OV_InvalidSignature OV_NeedDeregister OV_SessionKeyInvalid
    OV_SignerNotOwnerOrSessionKeyExpired
    PA_InvalidConvergencePeriod PA_InvalidImpactPrices PA_InvalidRateBounds PA_InvalidStaticInterestRate
    PA_InvalidSubId PA_WrongManager
    PT_CapExceeded
    RFQM_FeeTooHigh RFQM_InvalidActionsLength RFQM_InvalidSubaccountId RFQM_InvalidTakerHash
    RFQM_SignedAccountMismatch
    SAM_AlreadyRequestedWithdraw SAM_CooldownNotElapsed SAM_CooldownNotStarted SAM_NotOwnerAddress
    SM_BalanceBelowPCRMStaticCashOffset(uint256,uint256) SM_NotWhitelisted
    SRM_InvalidBaseDiscountFactor SRM_InvalidDepegParams SRM_InvalidOptionMarginParams
    SRM_InvalidOracleContingencyParams SRM_InvalidPerpMarginParams SRM_MarketNotCreated SRM_NoForwardPrice
    SRM_NoNegativeCash SRM_NotAccounts SRM_NotWhitelistManager SRM_PortfolioBelowMargin SRM_TooManyAssets
    SRM_UnsupportedAsset
    TFM_InvalidFromAccount TFM_InvalidRecipientOwner TFM_InvalidTransferActionLength TFM_ToAccountMismatch
    TM_AssetMismatch TM_AssetSubIdMismatch TM_FeeTooHigh TM_FillLimitCrossed TM_InvalidActionsLength
    TM_InvalidNonce TM_InvalidRecipientId TM_IsBidMismatch TM_PriceTooHigh TM_PriceTooLow
    TM_SignedAccountMismatch
    WERC_CannotBeNegative WERC_InvalidSubId WERC_OnlyAccountOwner
    WM_InvalidFromAccount WM_InvalidWithdrawalActionLength
""")
ERRORS += declare_errors("TM_InsufficientBalance")  # Only the reference venue has it.

_RFQ_TRADE = ("address asset", "uint256 subId", "int256 quoteAmt", "int256 baseAmt")

EVENTS = [
    declare_entry("event", "NonceUsed", "address indexed owner", "uint256 nonce"),
    declare_entry("event", "DepositedSubAccount", "uint256 indexed accountId", "address indexed owner"),
    declare_entry("event", "LiquidationPerpPrice", "address perp", "uint256 perpPrice", "uint256 confidence"),
    declare_entry(
        "event",
        "RFQTradeCompleted",
        "uint256 indexed maker",
        "uint256 indexed taker",
        {"type": "tuple[]", "name": "trades", "components": list(map(parse_parameter, _RFQ_TRADE))},
    ),
]

ABI = [*load_artifact("Matching").abi, *load_artifact("TradeModule").abi, *ERRORS, *EVENTS]
"""For a `Decoder`. The reference venue's ABI declares `OrderMatched` and `FeeCharged`."""
