"""The adaptation methods, by name. Imports none of them, so that the command line lists them quickly."""

METHODS = {
    "default": "pda_fast.methods.default:Default",
    "source_only": "pda_fast.methods.source_only:SourceOnly",
    "dan": "pda_fast.methods.dan:DAN",
    "dann": "pda_fast.methods.dann:DANN",
    "rtn": "pda_fast.methods.rtn:RTN",
    "adda": "pda_fast.methods.adda:ADDA",
    "iwan": "pda_fast.methods.iwan:IWAN",
    "pada": "pda_fast.methods.pada:PADA",
    "sspda": "pda_fast.methods.sspda:SSPDA",
    "san_no_selection": "pda_fast.methods.san:SANNoSelection",
    "san_no_entropy": "pda_fast.methods.san:SANNoEntropy",
    "san": "pda_fast.methods.san:SAN",
    "srl": "pda_fast.methods.srl:SRL",
}
